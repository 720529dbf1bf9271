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


def test_a_version_1_stamp_is_read_and_later_fields_are_ignored():
    text = '["id","dispatch","lock","claim",true,"try","17",1.5,2,true,null'
    stamp = Stamp("id", "dispatch", "lock", "claim", True, "try", "17", 1.5, 2, True, None)
    assert Stamp.loads(text + "]") == Stamp.loads(text + ',"new"]') == stamp
