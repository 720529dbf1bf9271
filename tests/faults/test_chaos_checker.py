"""The checker has to be able to fail. `make chaos` is the run itself."""

import sys

import pytest

from testbed.chaos.checker import History
from testbed.chaos.liveness import Timing
from testbed.processes import Process

TIMING = Timing(ttl=1.5, redelivery=18, order_timeout=30)


def job(job_id, at, fence, *, kind="ordered", took=1, sender=0, on="k", **worker):
    held = {"key": "k", "fence": fence, "limit": 1, "began": at, "until": at + took}
    held |= {"version": 0, "bare": False, "per": 0} | worker
    sent = {"kind": kind, "key": on, "ordered": kind == "ordered", "version": sender}
    sent["debounced"] = kind == "debounced"
    return [
        {"what": "sending", "id": job_id, "at": ord(job_id) / 1000, **sent},
        {"what": "accepted", "id": job_id, "at": 0.5},
        {"what": "held", "id": job_id, "at": at + took, **held},
        {"what": "done", "id": job_id, "at": at + took},
    ]


def dropped(at, holder):
    return [
        {"what": "sending", "id": "z", "at": at, "kind": "unique", "key": "k", "ordered": False},
        {"what": "skipped", "id": "z", "at": at, "holder": holder},
    ]


def plain(*args, **options):
    return job(*args, kind="plain", **options)


def note(what, at, **fields):
    return [{"what": what, "at": at, **fields}]


def rated(*times, per=2):
    terms = {"kind": "rated", "limit": 2, "per": per}
    return [each for n, at in enumerate(times) for each in job("abcd"[n], at, None, **terms)]


def dispatch(job_id, at=None, *, by=None, sending=0.0001, **options):
    """It runs at `at`, or is superseded then. Dispatches are sent in the order of their ids."""
    sent, accepted, *run = job(job_id, at or 1, at, kind="debounced", **options)
    accepted["at"] = sent["at"] + sending
    return [sent, accepted, *(note("superseded", at or 1, id=job_id, holder=by) if by else run)]


def paired(job_id, at, keys):
    return job(job_id, at, at, kind="paired", on=keys)


@pytest.mark.parametrize(
    ("records", "text"),
    [
        (job("a", 1, 1) + job("b", 3, 2) + job("c", 5, 3, kind="unique") + dropped(4, "c"), None),
        (job("a", 1, 1, took=5, kind="plain") + job("b", 3, 2, kind="plain"), "too many holders"),
        (job("a", 1, 2) + job("b", 3, 1), "fell"),
        (job("a", 1, 1) + job("b", 3, 1), "twice"),
        (job("a", 1, 1)[:2], "neither ran nor failed"),
        (job("a", 1, 1, kind="unique") + dropped(60, "a"), "not alive"),
        (dropped(1, "nobody"), "not alive"),
        (job("a", 3, 2) + job("b", 1, 1), "began before"),
        ([{"what": "left", "id": "a key", "at": 1}], "left behind"),
        ([{"what": "stuck", "process": "w", "at": 1}], "did not stop"),
        # A changed limit
        (plain("a", 1, 1, limit=2) + plain("b", 1.5, 2, limit=3), None),
        (plain("a", 1, 1, limit=1) + plain("b", 1.5, 2, limit=3), "too many holders"),
        # A changed key
        (plain("a", 1, 1) + plain("b", 1.5, 2, sender=1, version=1), None),
        (plain("a", 1, 1) + plain("b", 1.5, 2, version=1, key="new"), "too many holders"),
        (plain("a", 1, 1) + plain("b", 1.5, 2, sender=1), "too many holders"),
        (job("a", 3, 2) + job("b", 1, 1, sender=1), None),
        (job("a", 3, 2) + job("b", 1, 1, version=1), "began before"),
        # A worker without the middleware
        (job("a", 3, 2) + job("b", 1, 1, bare=True), None),
        (plain("a", 1, 1) + plain("b", 1.5, 2, bare=True), "too many holders"),
        # A rate
        (rated(1, 1.1, 3, 3.1), None),
        (rated(1, 1.1, 2.5), "too many starts"),
        (rated(1, 2.9, 3.1, 3.2), "too many starts"),
        (rated(5, 5.1, 5.2) + note("frozen", 4.9, began=2, process="w"), None),
        (rated(5, 5.1, 5.2) + note("frozen", 4.9, began=4.5, process="w"), "too many starts"),
        (rated(5, 5.1, 5.2) + note("outage", 4.9, began=2), None),
        (rated(5, 5.1, 5.2) + note("outage", 4, began=1), "too many starts"),
        (rated(1, 1.1, 2.5) + note("slow", 2, began=0, delay=0.4), None),
        (rated(1, 1.1, 2) + note("slow", 2, began=0, delay=0.4), "too many starts"),
        # Debounce
        (dispatch("a", by="b") + dispatch("b", by="c") + dispatch("c", 3), None),
        (dispatch("a", 3) + dispatch("b", 1), "which is newer"),
        (dispatch("a", 3, sending=0.1) + dispatch("b", 1), None),
        (dispatch("a", 1) + dispatch("b", 3) + dispatch("a", 5), None),
        (dispatch("a", 1) + dispatch("b", 1.5), "too many holders"),
        (dispatch("a", 1) + dispatch("b", by="a"), "which is older"),
        (dispatch("a", by="b") + dispatch("b", 1, on="other"), "no dispatch of its key"),
        (dispatch("a", by="b") + dispatch("b")[:1], "no later dispatch ran"),
        (dispatch("a", by="a"), "no later dispatch ran"),
        # Two keys
        (paired("a", 1, "0+1") + paired("b", 1.5, "2+3"), None),
        (paired("a", 1, "0+1") + paired("b", 1.5, "2+0"), "too many holders of paired:v0:0"),
        (paired("a", 1, "0+1") + paired("b", 1.5, "2+1"), "too many holders of paired:v0:1"),
    ],
)
def test_each_rule(records, text):
    found = History(records, TIMING).violations()
    assert found == [] if text is None else len(found) == 1 and text in found[0]


LATE = plain("a", 20, 1)
TWO_MISSING = job("a", 1, 1, bare=True) + job("c", 3, 2, bare=True) + job("b", 35, 3)
LOST_RETRY = job("a", 1, 1, bare=True) + job("b", 34, 3) + job("c", 35, 4)[:3]
LOST_RETRY += note("failed", 37, id="c")


@pytest.mark.parametrize(
    ("records", "stands_still"),
    [
        (plain("a", 7, 1), False),
        (LATE, True),
        (plain("b", 1, 0, took=18) + LATE, False),
        (plain("b", 1, 0, took=30, limit=2) + plain("a", 20, 1, limit=2), True),
        (LATE + note("outage", 16, began=1), False),
        (LATE + note("outage", 6, began=1), True),
        (LATE + note("full", 16, began=1), False),
        (LATE + note("damaged", 16, began=1, kind="plain", key="k"), False),
        (LATE + note("damaged", 16, began=1, kind="plain", key="other"), True),
        (LATE + note("worker", 1, process="w", state="stopping"), False),
        (LATE + note("worker", 1, process="other", state="stopping"), True),
        (LATE + note("frozen", 16, began=1, process="w"), False),
        (LATE + note("frozen", 16, began=1, process="other"), True),
        (LATE + note("deferred", 1, id="a", reason="unavailable", delay=15), False),
        (LATE + note("deferred", 1, id="a", reason="busy", delay=15), True),
        (LATE + note("in_hand", 1, ids=["a"], seconds=18), False),
        (LATE + note("in_hand", 1, ids=["b"], seconds=18), True),
        (
            LATE
            + note("in_hand", 1, ids=["a"], seconds=18)
            + note("deferred", 2, id="a", reason="busy", delay=1),
            True,
        ),
        (LATE + plain("b", 22, 2) + note("in_hand", 1, ids=["a"], seconds=18), True),
        (job("a", 20, 1) + job("b", 22, 2) + note("in_hand", 1, ids=["a"], seconds=18), False),
        (job("a", 1, 1, bare=True) + job("b", 35, 2), False),
        (job("a", 1, 1, bare=True) + job("b", 45, 2), True),
        (job("a", 1, 1) + job("b", 35, 2), True),
        (TWO_MISSING + job("d", 66, 4) + note("deferred", 36, id="d", reason="busy"), False),
        (TWO_MISSING + job("d", 66, 4) + note("deferred", 4, id="d", reason="busy"), True),
        (LOST_RETRY + job("d", 66, 5) + note("deferred", 4, id="d", reason="busy"), False),
        (LOST_RETRY + job("d", 80, 5) + note("deferred", 4, id="d", reason="busy"), True),
        (job("a", 1, 1)[:1] + job("b", 12, 2), False),
        (job("a", 1, 1)[:1] + job("b", 20, 2), True),
        (rated(1, 1.1, 21, per=20), False),
        (rated(1, 21, per=20), True),
        (rated(1, 1.1, 21), True),
        (dispatch("a", by="b") + dispatch("b", 3), False),
        (dispatch("a", by="b") + dispatch("b", 20), True),
        (job("a", 1, 1, kind="paired", on="0+1", took=18) + paired("b", 20, "1+2"), False),
        (paired("a", 1, "0+1") + paired("b", 20, "1+2"), True),
        (paired("a", 20, "0+1") + note("damaged", 16, began=1, kind="paired", key="1"), False),
    ],
)
def test_a_key_with_room_has_to_move_unless_a_fault_prevents_it(records, stands_still):
    found = History(note("worker", 0, process="w", state="up") + records, TIMING).violations()
    assert ["stood still" in text for text in found] == [True] * stands_still


@pytest.mark.services
async def test_a_lock_that_is_broken_on_purpose_is_caught(framework, spawn):
    options = ("--seconds", 8, "--seed", 1, "--sabotage")
    run = spawn(Process(sys.executable, "-m", "testbed.chaos", framework, *options))
    assert await run.exited(timeout=110) == 1
    assert "too many holders" in run.output
