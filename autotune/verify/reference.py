"""What the reference makes of some inputs, and a launch's outputs in the same form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autotune.backend.bench.compare import DEFAULT_RTOL, Array
from autotune.clock import Expired
from autotune.errors import SpecError, suggest
from autotune.model.plan import OUTPUTS, Slot
from autotune.model.trial import Config, Size
from autotune.spec.function import Function
from autotune.spec.space import default_config
from autotune.spec.views import from_memory, leaves, same_struct, seen, turned
from autotune.verify.child import Unusual
from autotune.verify.inputs import fitted, laid_out, scalars_of
from autotune.verify.setup import Setup
from autotune.verify.standin import Outputs

Arrays = dict[str, Array]
Slots = tuple[Slot, ...]
_FINISH_S = 5.0, 600.0


class Expected(NamedTuple):
    """By output, or for structs by field, as in `y.mass`."""

    values: Arrays
    precisions: dict[str, str]
    """The coarsest float type that each has been through."""
    masks: Arrays
    """The elements that do not count."""
    structs: dict[str, np.dtype[Any]]
    untouched: Arrays
    """The elements that the default config never writes, where it is the reference."""


class Reference:
    """`stand_in` runs the default config, for a spec that has no reference."""

    def __init__(
        self,
        setup: Setup,
        size: Size,
        unusual: Unusual | None,
        stand_in: Callable[[Arrays, Slots], Outputs],
    ) -> None:
        self._setup, self._size, self._unusual, self._stand_in = setup, size, unusual, stand_in
        self.spec = spec = setup.planner.spec
        self._args = {arg.name: arg for arg in spec.args}
        outputs = (arg for arg in spec.arrays if arg.role in OUTPUTS)
        self.triples = {arg.name for arg in outputs if arg.element_at(spec.typed(size))[1] == 3}
        """The outputs that are 3-vectors, whose fourth lane holds anything."""

    def given_inputs(self, rng: np.random.Generator, expired: Expired) -> Mapping[str, Any]:
        if not (inputs := self.spec.inputs):
            return {}
        own = {"rng": np.random.default_rng(rng.integers(1 << 62))}
        given = self._setup.functions.call(inputs, self._size, own, expired, self._unusual)
        if not isinstance(given, Mapping):
            raise SpecError(f"{inputs.where}: must return a dict of arrays by name")
        args, where = self._args, inputs.where
        return {n: laid_out(args[n], v, where) if n in args else v for n, v in given.items()}

    def expect(self, inputs: Arrays, slots: Slots, expired: Expired) -> Expected:
        spec, outputs = self.spec, {slot.name: slot for slot in slots if slot.role in OUTPUTS}
        untouched: Arrays = {}
        if reference := spec.reference:
            given = {
                s.name: seen(self._args[s.name], s, inputs[s.name])
                for s in slots
                if s.name in inputs
            }
            # numpy sums halves in half precision.
            given = {n: a.astype("f") if a.dtype == "float16" else a for n, a in given.items()}
            result = self._setup.functions.call(
                reference, given | scalars_of(spec, slots), self._size, expired, self._unusual
            )
            where, results = reference.where, _by_name(result, outputs, reference)
        else:
            where, (slots, memories, untouched) = spec.where, self._stand_in(inputs, slots)
            results = self._as_seen(memories, slots)
            if spec.finish:
                default = default_config(self._setup.planner, self._size)
                results, untouched = self._finished(spec.finish, default, slots, memories), {}
        if not spec.finish:
            _check_names(results, outputs, where)
        expected = Expected({}, {}, {}, {}, untouched)
        for name, value in results.items():
            if value is not None:
                self._add(expected, name, value, outputs, where)
        if not expected.values:
            raise SpecError(f"{where}: leaves every output unchecked; return at least one")
        return expected

    def rerun(self, expired: Expired) -> Callable[[Arrays, Slots], Arrays]:
        """For other inputs, of which a recording says nothing."""

        def values(inputs: Arrays, slots: Slots) -> Arrays:
            if self.spec.recorded:
                raise SpecError(f"{self.spec.where}: is recorded")
            return self.expect(inputs, slots, expired).values

        return values

    def _add(
        self, expected: Expected, name: str, value: Array, outputs: dict[str, Slot], where: str
    ) -> None:
        finish, types = self.spec.finish, {value.real.dtype.name}
        numeric = partial(_numeric, where=where)
        if not finish:
            value = turned(arg := self._args[name], value)
            if arg.struct is not None and not value.dtype.names:
                raise SpecError(
                    f"{where}: {name} is an array of {arg.dtype}; return a structured one"
                )
            if arg.struct is not None:  # it may have some of the fields only, and wider ones
                layout = value.dtype if same_struct(value.dtype, arg.struct) else arg.struct
                expected.structs[name], ours = layout, dict(leaves(np.zeros(1, layout), name))
                for path, field in leaves(value, name):
                    if path not in ours:
                        raise SpecError(f"{where}: {path} is no field; {suggest(path, ours)}")
                    _keep(
                        expected,
                        path,
                        field,
                        {field.real.dtype.name, ours[path].dtype.name},
                        numeric,
                    )
                return
        if value.dtype.names and (finish or value.nbytes == outputs[name].nbytes):
            expected.structs[name] = value.dtype
            for path, field in leaves(value, name):
                _keep(expected, path, field, {field.real.dtype.name}, numeric)
            return
        if finish:
            sources = [s for s in outputs.values() if name not in outputs or s.name == name]
            types |= {kind for slot in sources for kind in (slot.dtype, slot.element)}
            _keep(expected, name, value, types, numeric)
            return
        if (slot := outputs[name]).normalized and value.dtype.kind == "f":
            value = _from_fractions(value, slot.dtype)

        def shaped(array: Array) -> Array:
            array = fitted(array, slot, where)
            return array[..., :3] if name in self.triples else array

        _keep(expected, name, value, {*types, slot.dtype, slot.element}, shaped)

    def _as_seen(self, memories: Arrays, slots: Slots) -> Arrays:
        pairs = ((self._args[slot.name], slot) for slot in slots if slot.name in memories)
        return {s.name: seen(arg, s, from_memory(arg, s, memories[s.name])) for arg, s in pairs}

    def _finished(self, finish: Function, config: Config, slots: Slots, memories: Arrays) -> Arrays:
        arrays = self._as_seen(memories, slots)
        arrays |= {name: arrays[name][..., :3] for name in self.triples}
        given, expired = arrays | scalars_of(self.spec, slots), self._setup.clock.allow(*_FINISH_S)
        result = self._setup.functions.call(finish, given, {**config, **self._size}, expired)
        return _by_name(result, memories, finish)

    def observe(self, config: Config, slots: Slots, arrays: Arrays, expected: Expected) -> Arrays:
        """A launch's outputs, under the names and in the form of the expected values."""
        spec = self.spec
        if finish := spec.finish:
            arrays = self._finished(finish, config, slots, arrays)
        for slot in (
            () if finish else (s for s in slots if s.name in arrays.keys() - expected.structs)
        ):
            array = from_memory(self._args[slot.name], slot, arrays[slot.name])
            arrays[slot.name] = array[..., :3] if slot.name in self.triples else array
        for name in expected.structs.keys() & arrays.keys():
            whole = arrays.pop(name)
            arrays |= leaves(whole if finish else whole.ravel().view(expected.structs[name]), name)
        if finish and (missing := expected.values.keys() - arrays.keys()):
            raise SpecError(f"{finish.where}: gives no '{min(missing)}', as the reference does")
        where = finish.where if finish else spec.where
        return {name: _numeric(arrays[name], where) for name in expected.values}


def _keep(
    expected: Expected, name: str, value: Array, types: set[str], shaped: Callable[[Array], Array]
) -> None:
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        mask = np.ma.getmaskarray(value) * (1 + 1j if value.dtype.kind == "c" else 1)
        expected.masks[name], value = shaped(mask) != 0, np.ma.filled(value, 0)
    expected.values[name] = shaped(np.asarray(value))
    expected.precisions[name] = next((t for t in DEFAULT_RTOL if t in types), "float64")


def _by_name(
    result: Any, outputs: Mapping[str, Slot | Array], function: Function
) -> dict[str, Any]:
    """What a reference or a finish step returned, as a dict."""
    where, names = function.where, list(outputs)
    if result is None:
        raise SpecError(f"{where}: returned nothing; return the output, or a dict of outputs")
    if isinstance(result, Mapping):
        return dict(result)
    if not isinstance(result, tuple):
        return {names[0]: result}
    if len(result) == len(names):
        return dict(zip(names, result, strict=True))
    if len(names) == 1 and len({part is None or part.shape for part in result} - {True}) == 1:
        stacked = np.stack(result)
        if stacked.shape[1:] != outputs[names[0]].shape:  # its rows, and no second output
            return {names[0]: stacked}
    raise SpecError(
        f"{where}: returned a tuple of {len(result)}, but the outputs are: {', '.join(names)}; "
        "return one array for each, or a dict of them"
    )


def _check_names(results: Mapping[str, Any], outputs: Mapping[str, Slot], where: str) -> None:
    if unknown := results.keys() - outputs.keys():
        raise SpecError(f"{where}: '{min(unknown)}' is no output; {suggest(min(unknown), outputs)}")
    if missing := outputs.keys() - results.keys():
        mend = "return a dict with each output (None to leave one unchecked)"
        raise SpecError(f"{where}: gives no '{min(missing)}'; {mend}")


def _from_fractions(value: Array, dtype: str) -> Array:
    """For a normalised image. Floats that are all whole, and not all within 1, are its integers."""
    if (value == np.rint(value)).all() and np.abs(value).max() > 1:
        return value
    ends = np.iinfo(dtype)
    return np.asarray(np.rint(np.clip(np.nan_to_num(value), -(ends.min < 0), 1) * ends.max))


def _numeric(value: Any, where: str) -> Array:
    array = np.atleast_1d(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind not in "biuf":
        raise SpecError(f"{where}: a result must be numbers, not {array.dtype}")
    if not array.size:
        raise SpecError(f"{where}: a result is empty")
    return array
