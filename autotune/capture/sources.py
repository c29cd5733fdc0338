"""The sources that a capture has seen, the binaries that came from them, and a spec's copy of one."""

from __future__ import annotations

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.capture.log import Line, Log
from autotune.db.store import keep_in_cache, write_atomically
from autotune.spec.model import LOCALS

_INCLUDE = rb"((?:#|%:)[ \t]*(?:include|include_next|import)[ \t]*)"
_LOCAL = rb"%b[^\n]*?[\">]|((?:\b|(?<=-[DU]))(?:%b)_*\b)" % (_INCLUDE, "|".join(LOCALS).encode())
_WITH_OPERAND = "-D", "-U", "-I", "-include", "--include", "-isystem", "-iquote", "-idirafter"


def _without_locals(text: bytes) -> bytes:
    """A spec defines these names as the local size, so a program's own get one more underscore."""
    return re.sub(_LOCAL, lambda found: found[0] + b"_" * bool(found[2]), text)


def _note(binary: str) -> Path:
    """It holds only the path of the capture that knows the binary's source."""
    return paths.user_cache() / "binaries" / binary


class Sources:
    """They outlive a capture's run, as a later run may load a binary that this one has cached."""

    def __init__(self, folder: Path) -> None:
        self.folder, index = folder, folder / "index.json"
        data = json.loads(index.read_bytes()) if index.exists() else {}
        self.builds: dict[str, Line] = data.get("builds", {})
        self.binaries: dict[str, str] = data.get("binaries", {})

    def origin(self, program: str) -> str:
        """The build that a binary came from, if that is known; any other build is its own."""
        seen = {program}
        while program not in self.builds and (older := self.binaries.get(program, "")) not in seen:
            if not older:
                break
            seen.add(program := older)
        return program

    def names_of(self, program: str) -> list[str]:
        """All that the layer may know a build as."""
        return [program, *(b for b in self.binaries if b != program and self.origin(b) == program)]

    def _add(self, program: str, build: Line, texts: Path) -> None:
        for name in (build["text"], *(text for _, text in build["headers"])):
            write_atomically(self.folder / f"{name}.text", (texts / f"{name}.text").read_bytes())
        self.builds[program] = build

    def learn(self, log: Log) -> None:
        self.folder.mkdir(exist_ok=True)
        self.binaries |= log.binaries
        launched = {launch.program for launch in log.launches.values()}
        for program in (launched | {*log.binaries.values()}) & log.builds.keys() - {*self.builds}:
            self._add(program, log.builds[program], log.folder)
        for binary in (p for p in map(self.origin, launched) if p not in self.builds):
            with suppress(OSError, ValueError, KeyError):  # that capture may be gone
                other = Sources(Path(os.fsdecode(_note(binary).read_bytes())))
                self._add(program := other.origin(binary), other.builds[program], other.folder)
                self.binaries[binary] = program
        index = {"builds": self.builds, "binaries": self.binaries}
        write_atomically(self.folder / "index.json", json.dumps(index))
        for binary in (b for b in log.binaries if self.origin(b) in self.builds):
            keep_in_cache(_note(binary), bytes(self.folder))

    def _read(self, name: str) -> bytes:
        return (self.folder / f"{name}.text").read_bytes()

    def has_unseen_headers(self, program: str) -> bool:
        """Whether it may read a file that the layer has not hashed."""
        return bool(self.builds[program].get("unseen", True))

    def copy(self, program: str, into: Path, kernel: str) -> dict[str, Any]:
        """Write the source and its headers, and give the keys for a spec beside that folder."""
        build = self.builds[program]
        words, folders, cwd = _words(build["options"]), list[str](), build["cwd"]
        found = [path for path, _ in build["headers"]]
        searched = [word[2:].strip('"') for word in words if word.startswith("-I")]
        used = [name for name in searched if any(path.startswith(f"{name}/") for path in found)]
        used += ["."] * any(not path.startswith(("/", *used)) for path in found)

        def whole(path: str) -> str:
            return os.path.normpath(os.path.join(cwd, path))

        top = os.path.commonpath(
            [*map(whole, used), *(os.path.dirname(whole(p)) for p in found)] or "/"
        )

        def mirror(path: str) -> Path:
            return into / "include" / os.path.relpath(whole(path), top)

        texts = {into / f"{kernel}.cl": build["text"]} | {mirror(p): t for p, t in build["headers"]}
        for file, name in texts.items():
            text = _without_locals(self._read(name))
            for path in (path for path in found if path.startswith("/")):
                pattern = _INCLUDE + b'["<]' + re.escape(os.fsencode(path)) + rb'[">]'
                near = os.fsencode(os.path.relpath(mirror(path), file.parent))
                text = re.sub(pattern, rb'\1"' + near.replace(b"\\", b"\\\\") + b'"', text)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text)
        for name in used:
            mirror(name).mkdir(parents=True, exist_ok=True)
            folders.append(str(mirror(name).relative_to(into.parent)))
        if self.has_unseen_headers(program):
            folders += map(whole, [*searched, "."])
        options = [
            os.fsdecode(_without_locals(os.fsencode(word))) if word[:2] in ("-D", "-U") else word
            for word in words
            if not word.startswith("-I")
        ]
        options += [f'-I"{name}"' if " " in name else f"-I{name}" for name in folders]
        return {"source": f"{into.name}/{kernel}.cl", "options": options}


def _words(options: str) -> list[str]:
    """Each flag joined with its operand."""
    words: list[str] = []
    for word in re.findall(r'(?:[^\s"]|"[^"]*")+', options):
        if words and words[-1] in _WITH_OPERAND:
            words[-1] += word if len(words[-1]) == 2 else f" {word}"
        else:
            words.append(word)
    return words


def copy_binary(file: Path, into: Path, kernel: str) -> dict[str, Any]:
    shutil.copyfile(file, into / f"{kernel}.bin")
    return {"binary": f"{into.name}/{kernel}.bin"}
