"""What format version 1 stored has to open in every later version.

format_v1.json was dumped from a live server by version 1. Never regenerate it.
"""

import base64
import json
from pathlib import Path

from aiolocks.jobs.stamp import Stamp

from ..helpers import names

STORED = json.loads(Path(__file__).with_name("format_v1.json").read_text())


async def test_version_1_opens_whole(locks, server):
    for command in STORED["commands"]:
        server.do(*map(base64.b64decode, command))
    store, layout = locks._space.loop_state().store, locks._space.layout
    assert await names(locks) == ["held", "hot", "unique:report:402"]
    (claim,) = (await locks.inspect("unique:report:402")).holders
    assert (claim.job, claim.job_id) == ("report", "job-1")
    lease = await locks.restore("held", STORED["token"])
    assert lease.fence == STORED["fence"] and await lease.release()

    calls = []
    locks._space.loop_state().called = calls.append
    assert (await locks.inspect("hot")).waiting == 1
    assert await locks.force_release("hot") and await locks.force_release("unique:report:402")
    await store.take(layout.shard("hot"), "queue", 1)
    (call,) = calls
    assert call.body == b"\x00the message\xff"
    assert await store.forget(layout.shard("hot"), call.id)


V1_STAMP = ["id", "dispatch", "lock", "claim", True, "try", "17", 1.5, 2, True, None]


def test_a_version_1_stamp_is_read_and_written_as_it_was():
    stamp = Stamp.loads(json.dumps(V1_STAMP))
    assert (stamp.first_key("lock"), stamp.first_key("claim")) == ("lock", "claim")
    assert (stamp.standing.ticket, stamp.times_blocked, stamp.granted) == ("17", 2, True)
    assert json.loads(stamp.dumps())[:11] == V1_STAMP


def test_what_a_later_version_adds_to_a_stamp_is_kept():
    later = [*V1_STAMP, {"rules": {"f": ["new kind", ["k"], []]}, "new": 1}, "newer"]
    stamp = Stamp.loads(json.dumps(later))
    assert json.loads(stamp.for_attempt("next").dumps())[11:] == later[11:]
