"""Why a line stands still, and what to type."""

from collections import Counter
from typing import NamedTuple

from ..leases import operator, queues
from ..leases.space import LockSpace
from ..store.replies import InLine
from .text import command, duration


class Standstill(NamedTuple):
    key: str
    reason: str  # one word, for scripts
    text: str
    remedy: str
    command: str


async def explain(space: LockSpace, fronts: dict[operator.Line, list[InLine]]) -> list[Standstill]:
    """One for each line that has had room for a job, which has not come."""
    late = {
        line: job
        for line, front in fronts.items()
        if (job := next((each for each in front if each.turn == "missed"), None))
    }
    names = {job.queue for job in late.values() if job.queue}
    served = {name for name in names if await queues.count_workers(space, name)}
    missing: Counter[operator.Line] = Counter()
    never_came = [line for line, job in late.items() if job.process is None]
    async for line, rows in operator.read_lines(space, never_came):
        missing[line] += sum(each.process is None for each in rows)
    return sorted(
        _explain(space, line.key, job, job.queue in served, missing[line])
        for line, job in late.items()
    )


def _explain(space: LockSpace, key: str, job: InLine, served: bool, missing: int) -> Standstill:
    who, skip = f"job {job.job_id!r}", command(space, "skip", key)
    timeout = ""
    if job.overtaken_in is not None:
        timeout = f" It is passed over in {duration(max(job.overtaken_in, 0))} of worker time."
    if job.retry_in:
        text = f"{who} keeps its place for a retry that is due in {duration(job.retry_in)}."
        return Standstill(key, "retry", text + timeout, "Wait, or let the others go first:", skip)
    if job.process is None:
        text = (
            f"{who} was sent {duration(job.waited)} ago and never came to a worker that has the "
            f"middleware. That goes for {missing} in this line."
        )
        if job.queue and not served:
            text += f" No worker serves the queue {job.queue!r}."
        remedy = "If its workers are stopped or behind, start them. If it ran elsewhere or is lost:"
        return Standstill(
            key, "never_came", text + timeout, remedy, command(space, "skip", key, "--all")
        )
    if job.queue and not served:
        text = f"{who} is parked for the queue {job.queue!r}, and no worker serves that."
        remedy = "Start one with LockMiddleware (see also `aiolocks requeue`), or cancel the jobs:"
        return Standstill(key, "no_worker", text, remedy, command(space, "drop", key))
    text = (
        f"{who} has not come back: its workers have no free slot, or it is in a backlog, or the "
        "worker that had it was killed."
    )
    return Standstill(key, "absent", text + timeout, "Wait, or let the others go first:", skip)
