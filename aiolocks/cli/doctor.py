"""`doctor`: is this server fit for locks, and is every parked job being served?"""

import json
from argparse import Namespace
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from .. import clock
from ..errors import LockUnavailable
from ..leases import operator, queues
from ..leases.space import LockSpace
from ..locks import Locks, space_of
from ..store import survey
from ..store.layout import LOCK
from ..store.replies import Busy
from ..store.store import JobRef, result
from .standstill import explain
from .text import safe

OLDEST = (6, 2)
TURN = 2.1
OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"


class Finding(NamedTuple):
    level: str
    topic: str
    text: str
    remedy: str = ""
    command: str = ""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check the server; exit 1 if there is a problem")
    parser.add_argument("--json", action="store_true", help="print an array of findings")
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
        lines = await operator.all_lines(space)
        findings += [each async for each in _parked_jobs(space, lines)]
        findings += [each async for each in _lines(space, lines)]
    except LockUnavailable as error:
        findings.append(Finding(NOTE, "parked jobs", f"could not look: {error}"))
    if args.json:
        print(json.dumps([each._asdict() | {"level": each.level.lower()} for each in findings]))
    for level, topic, text, remedy, command in () if args.json else findings:
        print(f"{level:9}{topic:13}{safe(text)}")
        for line in filter(None, (remedy and f"-> {remedy}", command and f"   {command}")):
            print(f"{'':22}{line}")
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


async def _parked_jobs(space: LockSpace, lines: list[operator.Line]) -> AsyncIterator[Finding]:
    backlog = await queues.backlog_of(space, lines)
    for each in backlog:
        text = f"{each.parked} wait for the queue {each.queue}"
        if each.served:
            yield Finding(OK, "parked jobs", f"{text}, which has workers")
        else:
            remedy = (
                "Start a worker for that queue, with LockMiddleware. The jobs are kept. After a "
                "rollback or a move of a Taskiq queue, use `aiolocks requeue`."
            )
            yield Finding(PROBLEM, "parked jobs", f"{text}, which no worker is serving", remedy)
    if not backlog:
        yield Finding(OK, "parked jobs", "there are none")


async def _lines(space: LockSpace, lines: list[operator.Line]) -> AsyncIterator[Finding]:
    fronts = await operator.fronts(space, lines, 1)
    if any(each.turn == "open" for front in fronts.values() for each in front):
        await clock.sleep(TURN)  # to see whether those jobs come
        fronts = await operator.fronts(space, lines, 1)
    found = await explain(space, fronts)
    for each in found:
        text = f"{each.key!r} stands still: {each.text}"
        yield Finding(PROBLEM, "lines", text, each.remedy, each.command)
    if not found:
        yield Finding(OK, "lines", "none stands still while it has room")
