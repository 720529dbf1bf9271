"""What a job leaves in a reference cycle keeps its arguments alive, and the collector busy."""

import gc
from collections import Counter

import pytest

JOBS = 150  # a cancelled timer keeps its job's context until asyncio has a hundred to throw away


def refers_to_itself(start, among):
    seen, left = set(), [start]
    while left:
        for each in gc.get_referents(left.pop()):
            if each is start:
                return True
            if id(each) in among and id(each) not in seen:
                seen.add(id(each))
                left.append(each)
    return False


@pytest.fixture
def cycles():
    """Returns the classes of ours of which many are in unreachable cycles."""

    def look():
        gc.collect()
        among = set(map(id, gc.garbage))
        ours = (each for each in gc.garbage if str(type(each).__module__).startswith("aiolocks."))
        kinds = Counter(type(each) for each in ours if refers_to_itself(each, among))
        return {kind for kind, count in kinds.items() if count > 20}  # not an earlier test's app

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield look
    gc.set_debug(0)
    gc.garbage.clear()


RULES = {
    "lock": lambda locks: locks.without_overlapping("k", shared=True),
    "unique": lambda locks: locks.unique(),
    "rate": lambda locks: locks.rate_limited(limit=1000, per=0.1),
    "debounce": lambda locks: locks.debounced(quiet=0),
}


@pytest.mark.parametrize("rule", RULES)
async def test_a_job_leaves_no_cycle(app, locks, events, cycles, rule):
    @app.job(RULES[rule](locks))
    async def job(n: int):
        return n

    await app.start_worker()
    async with locks.lock("k"):
        handles = [await app.send(job, n) for n in range(JOBS)]
        if rule == "lock":
            await events.wait("deferred", JOBS)
    assert [await app.result(handle) for handle in handles] == list(range(JOBS))
    assert cycles() == set()
