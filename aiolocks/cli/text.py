"""Text for a terminal. Keys and job ids are other people's input, so none is printed raw."""

import shlex
import sys
from collections.abc import Iterable, Sequence

from ..leases.space import LockSpace
from ..snapshot import Snapshot

_WIDEST_COLUMN = 60

HEADINGS = ("KEY", "HOST", "PID", "JOB", "JOB ID", "AGE", "LEFT", "WAITING")


def safe(value: object) -> str:
    """Control characters become the escapes that a shell's $'...' reads."""
    text = "-" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _escape(each) for each in text)


def _escape(character: str) -> str:
    code = ord(character)
    return f"\\u{code:04x}" if 0x80 <= code <= 0xFF else ascii(character)[1:-1]


def complain(message: str) -> None:
    print(f"aiolocks: {safe(message)}", file=sys.stderr)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.1f}s"


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[safe(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells]


def holder_rows(snapshot: Snapshot) -> list[Sequence[object]]:
    """Rows under HEADINGS: one for each holder, or else one, which has any rate under JOB."""
    holders: list[Sequence[object]] = [
        (each.host, each.pid, each.job, each.job_id, duration(each.age), duration(each.time_left))
        for each in snapshot.holders
    ]
    nobody = (None, None, usage(snapshot) or None, None, None, None)
    return [(snapshot.key, *cells, snapshot.waiting) for cells in holders or [nobody]]


def usage(snapshot: Snapshot) -> str:
    """Of a rate. Empty for anything else."""
    parts = [f"{each.used}/{each.limit} per {each.per:g}s" for each in snapshot.windows]
    return ", ".join(
        parts + [f"paused for {duration(snapshot.paused_for)}"] * bool(snapshot.paused_for)
    )


def out_of_line(count: int) -> str:
    """Of debounced jobs. Empty if there are none."""
    subject = "job stands" if count == 1 else "jobs stand"
    return bool(count) * (
        f"{count} debounced {subject} in no line, waiting for a worker or for the key to go quiet, "
        "and cannot be skipped or dropped."
    )


def command(space: LockSpace, name: str, key: str, *options: str) -> str:
    """One that can be pasted into bash. The URL may have a password, so it is left out."""
    words = ["aiolocks", name, *options]
    if space.layout.namespace != "aiolocks":
        words.append(f"--namespace={_quoted(space.layout.namespace)}")
    return " ".join([*words, *["--"] * key.startswith("-"), _quoted(key)])


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + safe(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"
