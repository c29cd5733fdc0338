"""A spec at one size with one set of inputs: all that is needed to check a config."""

from __future__ import annotations

import itertools
from concurrent.futures import Future
from typing import Any

import numpy as np

from autotune.errors import SpecError, suggest
from autotune.job.data import by_name, finished, fitted, make_inputs, run_reference
from autotune.launch import ARRAYS, OUTPUTS, Slot
from autotune.opencl.compare import (
    DEFAULT_RTOL,
    Array,
    Tolerance,
    mismatch,
    poison_for,
    tolerance_for,
)
from autotune.opencl.failure import Failure
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, show
from autotune.worker.link import Item
from autotune.worker.rig import Rig, Task
from autotune.worker.wire import Message

_numbers = itertools.count()
_COPIES = 3
"""Of the buffers, at the peak, in each of the command, the workers and the device."""
_FEW = 32
_NUDGE = 2.0**-7


def check_room(rig: Rig, planner: Planner, size: Size, config: Config) -> None:
    """Refuse, before anything is allocated, buffers that the device or its machine cannot hold."""
    device, where = planner.device, f"{planner.spec.where}: the size {show(size)} is too large"
    arrays = [slot for slot in planner.launch(size, config).slots if slot.role in ARRAYS]
    largest, total = max(arrays, key=lambda slot: slot.nbytes), sum(slot.nbytes for slot in arrays)
    copies = _COPIES * (1 + (not rig.link.remote) + (rig.is_cpu or device.shared_memory))
    for what, needed, owner, room in (
        (
            f"the buffer {largest.name} takes",
            largest.nbytes,
            device.device_name,
            device.max_alloc_size,
        ),
        ("the buffers take", total, device.device_name, device.global_mem_size),
        (
            f"checking takes {copies} times the buffers,",
            copies * total,
            "the machine",
            rig.link.machine["memory"],
        ),
    ):
        if needed > room:
            raise SpecError(
                f"{where}: {what} {needed >> 20:,} MiB, and {owner} allows {room >> 20:,} MiB of "
                "memory; use a smaller one in 'sizes' or --size"
            )
    if not device.images and any(slot.image for slot in arrays):
        raise SpecError(
            f"{planner.spec.where}: args: {device.device_name} has no images; "
            "choose another --device"
        )


class Problem:
    """`config` is any valid one. `mode` is the `Workbench`'s: where the results are compared."""

    def __init__(
        self, rig: Rig, planner: Planner, size: Size, config: Config, seed: int, mode: str
    ) -> None:
        self.planner, self.size, self._rig = planner, size, rig
        spec, slots = planner.spec, planner.launch(size, config).slots
        check_room(rig, planner, size, config)
        rng = np.random.default_rng(seed)
        self._slots, self._outputs = slots, {s.name: s for s in slots if s.role in OUTPUTS}
        # The fourth lane of a 3-vector holds anything.
        self._triples = {
            a.name for a in spec.arrays if a.type_at(spec.typed(size))[1] == 3
        } & self._outputs.keys()
        self._judged_here = bool(spec.finish or self._triples)
        # NaN matches NaN, and so proves nothing: a root or a logarithm gets positive inputs.
        for signed in (True, False):
            self._inputs = make_inputs(spec, size, slots, planner.scope(size, config), rng, signed)
            self._expected, precisions = self._reference(self._inputs)
            if not any(np.isnan(want.min()) for want in self._expected.values()):
                break
        else:
            if not any(np.isfinite(want).any() for want in self._expected.values()):
                raise SpecError(
                    f"{spec.where}: reference: gives only NaN, so nothing could be checked; "
                    "give the inputs a 'range' that suits it"
                )
        scales = self._scales(rng)
        self._tolerances = {
            name: tolerance_for(want, precisions[name], spec.tolerance, scales.get(name, 0.0))
            for name, want in self._expected.items()
        }
        self.item = self._pack(mode, self._inputs, {} if self._judged_here else self._expected)

    def _reference(self, inputs: dict[str, Array]) -> tuple[dict[str, Array], dict[str, str]]:
        """The expected outputs, and the coarsest float type that each has been through."""
        spec, outputs = self.planner.spec, self._outputs
        if spec.reference:
            where = spec.reference.where
            results = run_reference(spec, self.size, self._slots, inputs, list(outputs))
        else:
            where, results = spec.where, self._default_outputs(inputs)
        if not spec.finish:
            if unknown := results.keys() - outputs.keys():
                raise SpecError(
                    f"{where}: '{min(unknown)}' is no output; {suggest(str(min(unknown)), outputs)}"
                )
            if missing := outputs.keys() - results.keys():
                raise SpecError(
                    f"{where}: gives no '{min(missing)}'; "
                    "return a dict with each output (None to leave one unchecked)"
                )
        expected, precisions = {}, {}
        for name, value in results.items():
            if value is not None:
                want = (
                    _numeric(value, where) if spec.finish else fitted(value, outputs[name], where)
                )
                expected[name] = (
                    want[..., :3] if name in self._triples and not spec.finish else want
                )
                sources = [outputs[name]] if name in outputs else list(outputs.values())
                types = {np.asarray(value).real.dtype.name, *(slot.dtype for slot in sources)}
                precisions[name] = next((kind for kind in DEFAULT_RTOL if kind in types), "float64")
        if not expected:
            raise SpecError(f"{where}: leaves every output unchecked; return at least one")
        return expected, precisions

    def _scales(self, rng: np.random.Generator) -> dict[str, float]:
        """A lone sum may be near zero by chance. How it moves with its inputs shows its terms'
        scale.
        """
        few = [
            n for n, want in self._expected.items() if want.size < _FEW and want.dtype.kind == "f"
        ]
        if not few or "atol" in self.planner.spec.tolerance:
            return {}
        nudged = {
            name: (array * (1 + _NUDGE * (rng.random(array.shape, np.float32) - 0.5))).astype(
                array.dtype
            )
            for name, array in self._inputs.items()
            if array.dtype.kind == "f"
        }
        try:
            moved = self._reference(self._inputs | nudged)[0]
        except SpecError:
            return {}
        scales = {}
        for name in few:
            want = np.nan_to_num(self._expected[name].astype(float), posinf=0, neginf=0)
            shift = np.nan_to_num(np.abs(moved[name] - want), posinf=0)
            # Capped, so that an error of 1% still fails.
            cap = np.median(np.abs(want)) * (1 if self._expected[name].itemsize == 2 else 30)
            scales[name] = float(min(np.median(shift) / _NUDGE * 12**0.5, cap))
        return scales

    def _default_outputs(self, inputs: dict[str, Array]) -> dict[str, Array]:
        rig, config, item = (
            self._rig,
            self.planner.default(self.size),
            self._pack("host", inputs, {}),
        )
        try:
            run = rig.request(
                "trial",
                "reference",
                problem=item,
                task=self.task(rig, config),
                timed=False,
                outputs=True,
            )
            return self._unpack(self._slots, rig.result(run))
        except Failure as failure:
            raise SpecError(
                f"{self.planner.spec.where}: has no reference, "
                f"and its default config fails: {failure}"
            ) from None
        finally:
            rig.link.drop(item.key)

    @staticmethod
    def _unpack(slots: tuple[Slot, ...], reply: Message) -> dict[str, Array]:
        outputs = [slot for slot in slots if slot.role in OUTPUTS]
        if [len(blob) for blob in reply[1]] != [slot.nbytes for slot in outputs]:
            raise Failure("runtime", "the worker sent outputs of the wrong size")
        return {
            s.name: b.view(s.dtype).reshape(s.shape) for s, b in zip(outputs, reply[1], strict=True)
        }

    def _pack(self, mode: str, inputs: dict[str, Array], expected: dict[str, Array]) -> Item:
        blobs: list[Array] = []

        def attach(array: Array | None) -> int | None:
            if array is None:
                return None
            blobs.append(array)
            return len(blobs) - 1

        arrays = {}
        for slot in (slot for slot in self._slots if slot.role in ARRAYS):
            want = expected.get(slot.name)
            arrays[slot.name] = (
                slot.dtype,
                slot.shape,
                attach(inputs.get(slot.name)),
                attach(want),
                Tolerance() if want is None else self._tolerances[slot.name],
                poison_for(np.zeros(1, slot.dtype) if want is None else want),
            )
        return Item(f"problem:{next(_numbers)}", {"arrays": arrays, "mode": mode}, blobs)

    def task(self, rig: Rig, config: Config) -> Task:
        spec = self.planner.spec
        return rig.task(spec.source, spec.kernel, self.planner.launch(self.size, config))

    def start(self, rig: Rig, task: Task, pool: str = "run", **keywords: Any) -> Future[Message]:
        return rig.request(
            "trial", pool, problem=self.item, task=task, outputs=self._judged_here, **keywords
        )

    def judge(self, config: Config, reply: Message) -> None:
        """Compare what a worker could not: outputs that need a step on this side first."""
        if not self._judged_here:
            return
        slots = self.planner.launch(self.size, config).slots
        arrays = self._unpack(slots, reply)
        arrays |= {name: arrays[name][..., :3] for name in self._triples}
        if finish := self.planner.spec.finish:
            arrays = by_name(
                finished(self.planner.spec, self.size, config, slots, arrays),
                list(self._outputs),
                finish.where,
            )
            if missing := self._expected.keys() - arrays.keys():
                raise SpecError(f"{finish.where}: gives no '{min(missing)}', as the reference does")
        for name, want in self._expected.items():
            got = _numeric(arrays[name], self.planner.spec.where)
            if got.size != want.size:
                raise Failure("correctness", f"{name} has shape {got.shape}, not {want.shape}")
            if message := mismatch(name, got, want, self._tolerances[name]):
                raise Failure("correctness", message)

    def check(self, rig: Rig, config: Config, pool: str, **keywords: Any) -> Message:
        """One untimed launch. Raises `Failure` unless it is right."""
        reply = rig.result(self.start(rig, self.task(rig, config), pool, timed=False, **keywords))
        self.judge(config, reply)
        return reply


def _numeric(value: Any, where: str) -> Array:
    array = np.atleast_1d(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind not in "biuf":
        raise SpecError(f"{where}: a result must be numbers, not {type(value).__name__}")
    if not array.size:
        raise SpecError(f"{where}: a result is empty")
    return array
