"""A failed build's log, cut down to what its reader needs."""

import re

_MAX_ERRORS = 8
_ERROR = re.compile(r"\berror\b ?:")
_NAMELESS = r"(?m)(?:(?:/[^:\n]*/)?tempfile_\w+\.cl|^input\.cl|^\d+(?=:\d+:\d+: ))(?=:\d)"
"""What PoCL, Oclgrind and Intel call a text that has no line marks."""


def shortened(log: str) -> str:
    """Each error once, with the lines that explain it."""
    kept, seen, left_out, keeping = [], set[str](), 0, True
    for line in re.sub(_NAMELESS, "source", log).split("\n"):
        if _ERROR.search(line):
            said = re.split(r":\d+:\d+>?:", line)[-1]
            keeping = said not in seen and len(seen) < _MAX_ERRORS
            left_out += not keeping
            seen.add(said)
        kept += [line] * keeping
    return "\n".join(kept + [f"({left_out} more left out)"] * bool(left_out))
