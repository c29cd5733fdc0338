"""What a spec may leave out about an image, as the source shows it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from autotune.spec.model import Arg

_SIBLINGS = {"1d": "buffer", "2d": "1d_array", "3d": "2d_array"}
"""The other kind of image with as many axes."""


def as_in_source(arg: Arg, keys: Mapping[str, Any], code: str, words: Collection[str]) -> Arg:
    """`keys` are those that the spec gives it."""

    def prefers(ours: str, other: str, after: str) -> bool:
        """By what stands before this argument's name, or else by what the source has at all."""
        near = [re.search(rf"\b{word}{after}{arg.name}\b", code) for word in (ours, other)]
        anywhere = [any(re.fullmatch(word, known) for known in words) for word in (ours, other)]
        found = near if any(near) else anywhere
        return bool(found[0] and not found[1])

    if not arg.image:
        return arg
    if keys["image"] not in (*_SIBLINGS, *_SIBLINGS.values()):
        sibling = _SIBLINGS[arg.image]
        types = f"image{sibling.replace('buffer', '1d_buffer')}_t", f"image{arg.image}_t"
        arg = arg._replace(image=sibling) if prefers(*types, r"\s+") else arg
    if "normalized" not in keys and re.fullmatch(r"u?int(8|16)", arg.type_at({})[0]):
        known = arg.dtype.startswith(("int", "uint"))
        fractions = prefers("(?:read|write)_image[fh]", "(?:read|write)_imageu?i", r"\s*\(\s*")
        arg = arg._replace(normalized=known and fractions)
    return arg
