"""Facts without libclang in this process: a child parses, and the user's cache keeps the answer."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from autotune import paths
from autotune.errors import SpecError
from autotune.spec.frontend.facts import NO_CLANG, Facts, NoClangError, Question, from_json

_PATIENCE_S = 300
_CHILD = "from autotune.spec.frontend.parse import serve; serve()"


def ask(question: Question, where: str = "the source") -> Facts:
    return ask_all((question,), where)[0]


@lru_cache(maxsize=32)
def ask_all(questions: tuple[Question, ...], where: str) -> Sequence[Facts]:
    """One child answers them all."""
    request = json.dumps(questions).encode()
    file = paths.user_cache() / "sources" / hashlib.sha256(_edition() + request).hexdigest()[:32]
    with suppress(OSError, ValueError, TypeError):
        return [*map(from_json, json.loads(file.read_bytes()))]
    answers = [*map(from_json, json.loads(reply := _from_child(request, where)))]
    # What a header on the disk holds, or that it is missing, is not in the file's name.
    if not any(a.includes or any("file not found" in e for e in a.errors) for a in answers):
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            (draft := file.with_suffix(f".{os.getpid()}")).write_bytes(reply)
            draft.replace(file)
    return answers


@cache
def _edition() -> bytes:
    """Another front end may answer otherwise."""
    return b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))


def _from_child(request: bytes, where: str) -> bytes:
    import subprocess

    command = [sys.executable, "-I", "-S", "-c", f"{paths.import_prelude()}; {_CHILD}"]
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        raise SpecError(f"{where}: reading it took over {_PATIENCE_S} s; make it smaller") from None
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if done.returncode == NO_CLANG:
            raise NoClangError(f"{where}: {why}")
        raise SpecError(f"{where}: libclang could not read it: {why or done.returncode}")
    return done.stdout
