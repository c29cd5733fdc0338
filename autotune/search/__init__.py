"""The search: the Optuna study, its sampler, the final, and replay."""
