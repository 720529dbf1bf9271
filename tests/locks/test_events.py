import asyncio
import dataclasses

import pytest

from ..helpers import take, virtual

pytestmark = virtual


async def test_acquired_and_released(locks, events):
    lease = await take(locks, "k")
    acquired, released = events
    assert (acquired.name, acquired.key, acquired.fence) == ("acquired", "k", lease.fence)
    assert (released.name, released.job, released.job_id) == ("released", None, None)
    assert acquired.waited > 0 and released.held >= 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        acquired.key = "other"


def test_an_unknown_name_is_refused(locks):
    with pytest.raises(ValueError, match=r"'skipped'.*got 'skip'"):
        locks.on("skip")


async def test_listeners_are_sync_or_async_and_can_be_removed(locks):
    heard = []

    @locks.on("acquired")
    async def later(event):
        await asyncio.sleep(0.01)
        heard.append(event)

    locks.on("*")(heard.append)
    await take(locks, "first")
    locks.off("acquired", later)
    locks.off("*", heard.append)
    await take(locks, "second")
    await locks.aclose()
    assert [event.key for event in heard] == ["first"] * 3


async def test_a_listener_that_raises_or_hangs_changes_nothing(locks, errors):
    async def fails(event):
        raise ValueError

    async def hangs(event):
        await asyncio.Event().wait()

    for listener in (lambda event: 1 / 0, fails, hangs):
        locks.on("acquired")(listener)
    assert not (await take(locks, "k")).lost
    assert len(errors()) == 2


async def test_a_loss_is_logged_on_one_line_with_no_listener(locks, caplog):
    lease = await locks.acquire("line\nbreak", ttl=10)
    await locks.force_release("line\nbreak")
    assert not await lease.release()
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("aiolocks", "WARNING")
    assert r"lost 'line\nbreak'" in record.getMessage()
