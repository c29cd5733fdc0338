"""Other entries' best configs, made to fit this space."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.search.ledger import Ledger
from autotune.spec.space import Rows
from autotune.trial import Config

_MAX_ENTRIES = 8


def fit_hints(ledger: Ledger, hints: Sequence[Sequence[Config]]) -> list[Rows]:
    """Valid rows for each of the most relevant entries, its winner first."""
    space = ledger.space
    fitted = []
    for winner, *runners_up in [entry for entry in hints if entry][:_MAX_ENTRIES]:
        row = ledger.row(winner)
        if row is None or not ledger.valid(row[None])[0]:
            winner = space.nearest(winner)
        # `nearest` reads the whole space, so runners-up only borrow the params that they lack.
        found = [space.row(winner | config) for config in ({}, *runners_up)]
        rows = np.array([row for row in found if row is not None], np.uint16)
        fitted.append(rows[ledger.valid(rows)])
    return fitted
