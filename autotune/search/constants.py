"""The numbers that shape `auto`. Scores are standardised, so weights are shares of one variance."""

# Each trait of a param: its prior weight as a coordinate, and as an effect that adds to a score.
SWITCH = 0.22, 0.03  # which of two values
WORD = 0.2, 0.15
MAGNITUDE = 4.5, 0.3
CURVATURE = 0.0, 0.05
LEVEL = 0.12, 0.03  # which of several numbers
POWER_OF_TWO = 1.0, 0.15
NULL = 0.5, 0.1
# The prior weights of traits of several params. The pairs share theirs.
TOTAL_PLACE, PAIRS_EFFECT, GROUP_EFFECT, WARM_EFFECT = 0.09, 0.5, 0.15, 0.7
PAIR_MEAN, WARM_MEAN = 0.7, 0.3  # taken off these effects, to centre them
MAX_LEVELS, MAX_PAIRED, LEAST_SPREAD = 32, 16, 0.25
LINEAR_OCTAVES = 1.6, 5.7  # not whole, so that no value passes for a power of two
GROUP_OCTAVES, GROUP_SHARPNESS, WARM_SHARPNESS = (2, 5, 7, 10), 0.125, 1.5

# Beliefs: what a trait adds to the score that is expected before any trial.
SHORT_BELIEF, SHORT_VALUES, SHORT_OCTAVES = 0.5, 4, 3
POWER_BELIEF, LARGE_POWER_BELIEF, LARGE_OCTAVES = 0.6, 1.3, 4
WARM_BELIEF, BEST_GROUP_OCTAVE = 2.0, 7
FADE = 50  # after this many trials, beliefs count for half

# The process, and the Rprop steps that fit the logarithms of its weights.
AMPLITUDE, NOISE, LEAST_NOISE, OFFSET_VARIANCE = 0.9, 0.015, 1e-3, 1.5
OPTIMISM = 0.2  # how far above the trials' mean an unexplored config is taken to score
FLAT_SPEEDS = 0.1  # below this range of squared speeds, a failure scores as no speed at all
PLACE_SLACK, EFFECT_SLACK = 1.7, 1.35  # the deviations of the weights' priors
FIRST_STEP, STEP_RANGE, STEP_GROWTH, STEP_SHRINKAGE = 0.25, (0.05, 0.5), 1.2, 0.6
STEPS_PER_TRIAL = {0: 3, 40: 1, 100: 1 / 4, 400: 1 / 32}  # from this many trials on
MAX_STEPS = 12
REMEMBERED, REMEMBERED_RUNNING = 192, 48  # the most trials in the model, whose cost is cubic
FASTEST, LATEST, BUILD_PRIORITY = 48, 32, 0.5  # those always kept; a build's best is favoured

# Picks.
MARGIN = 0.33  # smaller gains are not looked for
DOUBT = 0.5  # how many deviations below its forecast a running config is taken to score
COST_WEIGHT = 0.5  # below 1, because a new build also opens its other local sizes
LAUNCHES_PER_BUILD, LEAST_BUILD_ROUNDS = 24, 4
FIRST_PICKS_NOISE = 1 / 3  # the belief alone is only a guess
NEWS_SHARE, MAX_NEWS = 32, 12  # a forecast may lag by one trial in so many, and by so many
WARM_ENTRIES, RUNNER_UP_EVERY = 8, 3
ALL_CANDIDATES_BELOW, DRAWS, MOVES, CROSSES = 700, 250, 128, (80, 120, 80, 120)
LEADERS, PROMISING = 16, 60  # the fastest trials, and the last forecast's best, seed candidates
CENTRES, PARENTS = 3, 8  # how many of those have their neighbours tried, and are crossed

# Stopping.
GAIN = 1.02  # a smaller step may be noise
PATIENCE, PLATEAU_PATIENCE = 150, 60
PLATEAU, PLATEAU_SHARE = 1.05, 0.4
LEAST_EFFORT = 1 / 8  # of a further local size of a build, as a share of a trial
