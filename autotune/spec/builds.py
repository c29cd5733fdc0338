"""Which params reach the compiler. The others change a scalar or a launch, and cost no build."""

import re
from collections.abc import Collection

from autotune.model.plan import BATCH_SIZE, Role
from autotune.spec.model import BATCH_MODIFIER, LOCALS, Spec

_TYPE = r"\b(?:u?(?:char|short|int|long)|unsigned|half|float|double|size_t|bool)\d*\s+(?:const\s+)?"


def is_declared(name: str, code: str) -> bool:
    """As a variable. A plain lookup needs this, so no compiler is asked."""
    return bool(re.search(rf"{_TYPE}{name}\s*[,;)=]", code))


def with_build_params(spec: Spec, code: str, words: Collection[str]) -> Spec:
    """`code` is the source without comments, and `words` its words."""
    launched = {name for part in spec.expressions for name in part.names}
    grouping = {BATCH_MODIFIER, BATCH_SIZE, *LOCALS, *spec.locals}
    grouping.update(*(part.names for stage in spec.steps for part in stage.local_size or ()))
    computed = {name for define in spec.defines.values() for name in define.names}
    scalars = {a.name for stage in spec.steps for a in spec.args_of(stage) if a.role == Role.SCALAR}
    fed = {name for stage in spec.steps for arg in spec.args_of(stage) for name in arg.names}
    unseen = " ".join(spec.options) + " ".join(str(spec.params[name]) for name in spec.flags)

    def is_variable(name: str) -> bool:
        declared = name in scalars or is_declared(name, code)
        return bool(declared) and not re.search(rf"#\s*(el)?if.*\b{name}\b", code)

    def may_be_read(name: str) -> bool:
        """Also by way of an option, a header that was not found, or a name pasted together."""
        pasted = "##" in code and any(name[:end] in words for end in range(2, len(name)))
        return name in unseen or pasted or bool(re.search(r"#\s*include", code))

    def builds(name: str) -> bool:
        if name in computed or name in spec.flags or (name in words and name not in variables):
            return True
        if name in grouping or name in variables:
            return False
        return name not in launched or (may_be_read(name) and not spec.is_binary)

    variables = frozenset(n for n in spec.params if n in fed and n in words and is_variable(n))
    searched = dict.fromkeys([*spec.params, *spec.locals])
    return spec._replace(build_params=tuple(filter(builds, searched)), variables=variables)


def with_overrides(spec: Spec) -> Spec:
    """With a source that leaves it to the build to define each param, define and type variable."""
    names = {*spec.build_params, *spec.defines, *spec.types} - spec.flags - spec.variables
    # Nearly always, each has at most a default right after its #ifndef.
    pairs = re.findall(r"#[ \t]*(?:ifndef\s+(\w+).*\s*#[ \t]*)?define[ \t]+(\w+)", spec.source)
    if not any(name in names and name != guard for guard, name in pairs):
        return spec
    from autotune.spec.overrides import without_own_definitions

    return spec._replace(source=without_own_definitions(spec, names))
