import time
from contextlib import suppress
from pathlib import Path


def wait_until(condition, seconds=90):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return found


def marked_with(text):
    """The processes that have this in their environment."""
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if str(text).encode() in environ.read_bytes():
                found.append(int(environ.parent.name))
    return found


def journal_of(folder):
    return "".join(path.read_text() for path in folder.glob("cache/trials/*.jsonl"))
