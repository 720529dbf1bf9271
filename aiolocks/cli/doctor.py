"""`doctor`: is this server fit for locks, and is every parked job being served?"""

from argparse import Namespace
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from ..errors import LockUnavailable
from ..leases import operator, queues
from ..leases.space import LockSpace
from ..locks import Locks, space_of
from ..store import survey
from ..store.layout import CALLS, LOCK
from ..store.replies import Busy
from ..store.store import JobRef, result
from .text import safe

OLDEST = (6, 2)
OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"


class Finding(NamedTuple):
    level: str
    topic: str
    text: str
    remedy: str = ""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check the server; exit 1 if there is a problem")
    parser.set_defaults(handler=doctor)


async def doctor(locks: Locks, args: Namespace) -> int:
    space = space_of(locks)
    await survey.describe(space.servers)  # a wrong URL or password ends it here
    findings = [await _permissions(space)]
    servers = await survey.describe(space.servers)
    for server in servers:
        where = f"{server.address}: " if len(servers) > 1 else ""
        findings += [each._replace(text=where + each.text) for each in _examine(server)]
    try:
        findings += [each async for each in _parked_jobs(space)]
    except LockUnavailable as error:
        findings.append(Finding(NOTE, "parked jobs", f"could not look: {error}"))
    for level, topic, text, remedy in findings:
        print(f"{level:9}{topic:13}{safe(text)}" + (f"\n{'':22}-> {remedy}" if remedy else ""))
    return int(any(each.level == PROBLEM for each in findings))


def _examine(server: survey.ServerInfo) -> Iterator[Finding]:
    if not (fields := server.fields):
        remedy = "Allow +info, or check the version, eviction and persistence by hand."
        yield Finding(NOTE, "version", "INFO is not allowed", remedy)
        return
    version = fields.get("redis_version", "")
    name = (
        f"Valkey {fields['valkey_version']}" if "valkey_version" in fields else f"Redis {version}"
    )
    if not version:
        yield Finding(NOTE, "version", "unknown: INFO does not say", "Check it by hand.")
    elif tuple(map(int, version.split(".")[:2])) < OLDEST:
        yield Finding(PROBLEM, "version", name, "Upgrade to Redis 6.2 or later, or to Valkey.")
    else:
        yield Finding(OK, "version", name)
    if not server.tells_eviction_policy:
        remedy = "Check by hand that a full server does not evict keys."
        yield Finding(NOTE, "eviction", "unknown: INFO has no maxmemory_policy", remedy)
    elif policy := server.eviction_policy:
        text = f"maxmemory-policy is {policy}, so a full server drops locks that are held"
        yield Finding(PROBLEM, "eviction", text, "Set maxmemory-policy to noeviction.")
    else:
        yield Finding(OK, "eviction", "keys are never evicted")
    if server.has_aof:
        yield Finding(OK, "persistence", "AOF is on")
    else:
        text = "AOF is off, so a restart can forget locks, claims and parked jobs"
        yield Finding(NOTE, "persistence", text, "Set appendonly yes, and guard writes by fence.")


async def _permissions(space: LockSpace) -> Finding:
    try:
        if not await _rehearse(space):
            text = "a second entrant was let into a trial lock, so locks do not exclude here"
            return Finding(
                PROBLEM, "exclusion", text, "Use a server that docs/operations.md lists."
            )
        for endpoint in await survey.primaries(space.servers):
            async with survey.visit(space.servers, endpoint) as ask:
                await ask("PUBLISH", space.layout.process_channel("doctor"), "[]")
                await ask("SUBSCRIBE", space.layout.process_channel("doctor"))
    except LockUnavailable as error:
        remedy = "Use a primary with free memory, and the ACL in docs/operations.md."
        return Finding(PROBLEM, "permissions", str(error), remedy)
    return Finding(OK, "permissions", "a trial lock was taken, waited for and released")


async def _rehearse(space: LockSpace) -> bool:
    """Whether a second entrant was kept out."""
    store = space.loop_state().store
    first, second = store.new_token(), store.new_token()
    key = f"doctor:{first}"
    where, job = (space.layout.shard(key), key), JobRef(id=second, name="doctor", job_id=second)
    await result(store.enter(*where, first, 5, 1, 0, "", None))
    entry = await result(store.enter(*where, second, 5, 1, 5, "", job))
    await result(store.inspect(*where, LOCK))
    for token in (first, second):
        await result(store.release(*where, token, token))
    return isinstance(entry, Busy)


async def _parked_jobs(space: LockSpace) -> AsyncIterator[Finding]:
    counts: Counter[str] = Counter()
    async for snapshot in operator.scan(space, "*", only_contended=True):
        line = await operator.line(space, snapshot.key, 100)
        counts.update(each.queue for each in line if each.queue and each.state != "present")
    # A parked message can outlive its place in line.
    async for names in space.loop_state().store.scan_keys(CALLS, "*"):
        counts |= Counter(set(names))
    for queue, count in sorted(counts.items()):
        text = f"{count} or more wait for the queue {queue}"
        if workers := await queues.count_workers(space, queue):
            yield Finding(OK, "parked jobs", f"{text}, which has {workers} worker processes")
        else:
            remedy = "Start a worker for that queue, with LockMiddleware. The jobs are kept."
            yield Finding(PROBLEM, "parked jobs", f"{text}, which no worker is serving", remedy)
    if not counts:
        yield Finding(OK, "parked jobs", "there are none")
