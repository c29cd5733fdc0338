"""Choosing the config that an entry lends to other sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune.clock import Expired
from autotune.db.format import Coverage
from autotune.model.failure import Failure, Status
from autotune.model.trial import Config, show
from autotune.spec.space import default_config
from autotune.tuning.families import Families
from autotune.tuning.journal import Journal
from autotune.verify.examiner import Findings
from autotune.verify.lending import WrongAt


class Loan(NamedTuple):
    config: Config | None = None
    probed: Coverage = Coverage()
    findings: Findings | None = None
    refusal: str = ""
    """Why the first config that failed is not lent."""
    default_probed: bool = False
    wrong_default: WrongAt | None = None
    obstacle: str = ""
    """What kept the probes from some size."""


def lend(families: Families, config: Config, baseline: Config, journal: Journal) -> Loan:
    """Raises `WrongAt` or `Failure` unless it is right at other sizes, as far as can be told."""
    if journal.condemned(config, "probe"):
        raise Failure(Status.CRASH, "was being probed when two runs died")
    with journal.probing(config):
        if (probed := families.examiner.prober.coverage(config)) is None:
            return Loan()
        findings = families.examine(config, baseline)
        families.examiner.check_for_lending(config, findings)
    return Loan(config, probed, findings) if findings.complete else Loan()


def choose_loan(
    families: Families, ranking: Sequence[Config], baseline: Config, journal: Journal
) -> Loan:
    """The first of `ranking` that is right at other sizes too, and how the default fares there."""
    problem, loan, refusal = families.problem, Loan(), ""
    if problem.planner.spec.recorded:
        return loan
    prober = families.examiner.prober
    for config in _candidates(families, ranking, baseline, prober.expired):
        try:
            loan = lend(families, config, baseline, journal)
            break
        except (WrongAt, Failure) as fault:
            refusal = refusal or f"{show(config)} {fault}"
    default = default_config(problem.planner, problem.size)
    tried = loan.config == default and bool(loan.probed.reach)
    if baseline == default and not (tried or prober.wrong_default):
        tried = prober.try_default(default)
    loan = loan._replace(obstacle=prober.obstacle.partition("\n")[0])
    return loan._replace(refusal=refusal, default_probed=tried, wrong_default=prober.wrong_default)


def _candidates(
    families: Families, ranking: Sequence[Config], baseline: Config, expired: Expired
) -> Iterator[Config]:
    tries, planner, size = Counter[object](), families.problem.planner, families.problem.size
    grouped = {families.of(config) for config in ranking if None not in config.values()}
    for config in ranking:
        family = families.of(config)
        failing = family in families.failing
        if config != ranking[0] and family in families.faulty:
            continue
        # At another size, NULL is a local size that nobody has tried. Lend it only if one must.
        if config != baseline and None in config.values() and (planner.padded or failing):
            nulls = [name for name in planner.locals if config[name] is None]
            groups = ({name: own[name] for name in nulls} for own in planner.defaults())
            modest = (planner.valid(size, config | g) for g in groups if None not in g.values())
            if failing or family in grouped or not (config := next(filter(None, modest), {})):
                continue
        # A family that fails twice most likely fails for its params, not its local size.
        tries[family] += 1
        if config == baseline or not (tries[family] > 2 or (len(tries) > 1 and expired())):
            yield config
