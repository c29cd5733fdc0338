"""Reading what the layer has written: one log for each process, and the files that they name."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from autotune.model.device import IDENTITY, Device

Line = dict[str, Any]


class Given(NamedTuple):
    """An argument, as the program set it."""

    kind: str
    """value, local (a size without a value), memory, sampler, svm or unset."""
    hash: str
    size: int
    value: str = ""
    sampler: tuple[int, ...] = ()
    root: int = 0
    """The buffer that it is, or is a part of; 1 for the host's memory."""
    offset: int = 0
    image: tuple[int, ...] = ()
    """OpenCL's codes for its type of memory, channel order and channel type."""
    region: tuple[int, ...] = ()


@dataclass
class Launch:
    """All the launches of one build of a kernel with one shape, told by the one that was copied."""

    key: str
    program: str
    shape: str
    device: str
    kernel: str
    fate: str
    required: bool
    offset: list[int]
    items: list[int]
    local: list[int]
    args: list[Given]
    varied: set[int] = field(default_factory=set)
    """The arguments whose values were not always the same."""
    count: int = 0
    seconds: float = 0.0

    def absorb(self, other: Launch) -> None:
        pairs = enumerate(zip(self.args, other.args, strict=False))
        self.varied |= other.varied | {at for at, (a, b) in pairs if a.hash != b.hash}
        self.count, self.seconds = self.count + other.count, self.seconds + other.seconds


@dataclass
class Log:
    folder: Path
    started: bool = False
    """Whether any process loaded the layer."""
    devices: dict[str, Device] = field(default_factory=dict)
    builds: dict[str, Line] = field(default_factory=dict)
    """Those from source: the names of their texts, their options and their folder."""
    binaries: dict[str, str] = field(default_factory=dict)
    """The build that each came from."""
    code: dict[tuple[str, str], Path] = field(default_factory=dict)
    """The binary of a build without a source, by build and device."""
    launches: dict[str, Launch] = field(default_factory=dict)

    def why_empty(self, program: str) -> str:
        if self.started:
            why = "it opened OpenCL, but launched no kernel. If it falls back on the CPU, name a "
            return f"saw no launch of {program}: {why}device (OpenCV: OPENCV_OPENCL_DEVICE=:CPU:)"
        return (
            f"saw no launch of {program}: it never loaded the layer. Either it did not use OpenCL, "
            "or it cleared its environment or is setuid, or it brings a libOpenCL of its own that has "
            "no layers; then put that one's folder in LD_LIBRARY_PATH, and pass --preload"
        )


def lines_in(folder: Path) -> Iterator[tuple[int, Line]]:
    """Each with its process. A crash or a full disk may have cut one short."""
    for path in sorted(folder.glob("*.log")):
        with path.open("rb") as file:
            for text in file:
                with suppress(ValueError):
                    yield int(path.stem), json.loads(text)


def _text(digits: str) -> str:
    return os.fsdecode(bytes.fromhex(digits))


def _launch(line: Line) -> Launch:
    plain = (line[name] for name in ("key", "program", "shape", "device"))
    key, program, shape, device = plain
    return Launch(
        *(key, program, shape, device, _text(line["kernel"]), line["fate"], line["required"] > 0),
        *(line["offset"], line["global"], line["local"], [Given(**a) for a in line["args"][1:]]),
    )


def read_log(folder: Path) -> Log:
    log, totals = Log(folder), dict[str, list[float]]()
    fates, varied = dict[str, str](), list[Line]()
    for _, line in lines_in(folder):
        match line["is"]:
            case "start":
                log.started = True
            case "device":
                texts = {name: _text(line[name]) for name in IDENTITY if name != "compute_units"}
                log.devices[line["id"]] = Device.from_mapping(line | texts)
            case "build" if "text" in line:
                headers = [[_text(h["path"]), h["text"]] for h in line["headers"][1:]]
                texts = {name: _text(line[name]) for name in ("options", "cwd")}
                build = {"text": line["text"], "headers": headers, "unseen": line.get("unseen", 1)}
                log.builds.setdefault(line["id"], build | texts)
            case "binary" if line["id"] != line["of"]:
                log.binaries[line["id"]] = line["of"]
            case "code":
                log.code[line["id"], line["device"]] = folder / f"{line['text']}.text"
            case "shape":
                new = _launch(line)
                old = log.launches.setdefault(new.key, new)
                kept, other = (new, old) if new.fate == "unfinished" else (old, new)
                kept.absorb(other)
                log.launches[new.key] = kept
            case "copied":
                fates[line["key"]] = line["fate"]
            case "varied":
                varied.append(line)
            case "launch":
                total, (*_, start, end) = totals.setdefault(line["key"], [0, 0]), line["times"]
                total[:] = total[0] + 1, total[1] + max(end - start, 0) * bool(start) / 1e9
    for key, launch in log.launches.items():
        count, launch.seconds = totals.get(key, (0, 0))
        launch.count, launch.fate = int(count), fates.get(key, launch.fate)
    for line in (line for line in varied if line["key"] in log.launches):
        log.launches[line["key"]].varied |= {at for at in range(64) if line["args"] >> at & 1}
    return log
