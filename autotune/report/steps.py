"""Where a pipeline's time goes."""

from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]


def step_times(result: Json, which: str) -> dict[str, float]:
    """Milliseconds by step, of the `best` or the `baseline`. Empty unless it is a pipeline."""
    if not (timed := result.get(which)):
        return {}
    own = (t for t in result["trials"] if t["config"] == timed["config"] and t.get("shares"))
    shares = next(own, {"shares": ()})["shares"]
    names = result.get("steps") or [f"step {at + 1}" for at in range(len(shares))]
    return {name: share * timed["time_ms"] for name, share in zip(names, shares, strict=False)}
