"""What format version 1 stored has to open in every later version.

format_v1.json was dumped from a live server by 0.1.0, and format_v1_flow.json by 0.2.0, which added
rates and debouncing. Never regenerate them.
"""

import base64
import json
from pathlib import Path

import pytest

from aiolocks import LockBusy
from aiolocks.jobs.stamp import Stamp

from ..helpers import names


def load(server, name):
    stored = json.loads(Path(__file__).with_name(name).read_text())
    for command in stored["commands"]:
        server.do(*map(base64.b64decode, command))
    return stored


async def test_version_1_opens_whole(locks, server):
    stored = load(server, "format_v1.json")
    store, layout = locks._space.loop_state().store, locks._space.layout
    assert await names(locks) == ["held", "hot", "unique:report:402"]
    (claim,) = (await locks.inspect("unique:report:402")).holders
    assert (claim.job, claim.job_id) == ("report", "job-1")
    lease = await locks.restore("held", stored["token"])
    assert lease.fence == stored["fence"] and await lease.release()

    calls = []
    locks._space.loop_state().called = calls.append
    assert (await locks.inspect("hot")).waiting == 1
    assert await locks.force_release("hot") and await locks.force_release("unique:report:402")
    await store.take(layout.shard("hot"), "queue", 1)
    (call,) = calls
    assert call.body == b"\x00the message\xff"
    assert await store.forget(layout.shard("hot"), call.id)


async def test_version_1_rates_and_debounces_open_whole(locks, server):
    per = load(server, "format_v1_flow.json")["per"]
    async with locks.rate_limit("api", limit=5, per=per, cost=2, wait=0):  # 3 were used
        pass
    for key in ("api", "paused"):
        with pytest.raises(LockBusy) as refused:
            await locks.rate_limit(key, limit=5, per=per, wait=0).__aenter__()
        assert refused.value.retry_after > 3600
        assert await locks.force_release(f"rate:{key}")

    store = locks._space.loop_state().store
    where = (store.layout.shard("debounce:doc"), "debounce:doc")
    for dispatch, verdict in (("older", "job-newer"), ("newer", 0)):
        assert await store.check_debounce(*where, dispatch, "job", 0, 0, False, "") == verdict
        await store.forget_debounce(*where, dispatch)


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
