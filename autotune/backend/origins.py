"""From a line of the text that is built to the user's file and line, by its `#line` marks."""

import re
from collections.abc import Sequence

LINE_MARK = re.compile(r'(?m)^#line (\d+)(?: "(.*)")?$')


def origin(lines: Sequence[str], line: int) -> tuple[str, int]:
    """The file's name is empty before the first mark that has one."""
    number, name = 0, ""
    for text in lines[: max(line - 1, 0)]:
        number += 1
        if mark := LINE_MARK.match(text):
            number, name = int(mark[1]) - 1, name if mark[2] is None else mark[2]
    return name, number + 1


def in_users_terms(log: str, source: str) -> str:
    """NVIDIA's compiler heeds no marks in its messages, and calls the whole text `<kernel>`."""
    lines = source.split("\n")

    def place(found: re.Match[str]) -> str:
        name, line = origin(lines, int(found[1]))
        return f"{name or 'source'}:{line}:"

    return re.sub(r"(?m)^<kernel>:(\d+):", place, log)
