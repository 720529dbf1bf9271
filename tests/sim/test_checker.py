"""Each check has to be able to fail, and to pass a history that is only just right."""

import re
import sys
from dataclasses import replace

import pytest

from testbed.processes import ROOT, Process
from testbed.promises.checker import violations
from testbed.promises.declarations import Application, Call, Kind, Rule
from testbed.promises.history import History, Timing

LOCK, OTHER = Rule("lock", ("k",), shared=True), Rule("lock", ("k{a}",), shared=True, label=1)
RATE = Rule("rate", ("r",), shared=True, limit=2, per=10)
UNIQUE, ORDERED = Rule("unique", ("u",)), replace(LOCK, order_timeout=30)
DEBOUNCE = Rule("debounce", ("d",), quiet=1, max_delay=10)
CAP, PATIENT = replace(LOCK, limit=2), replace(LOCK, max_wait=3)


def note(what, at, process="worker", **fields):
    return [{"what": what, "at": at, "process": process, **fields}]


def sent(id, at, **call):
    ask = note("ask", at, "client", id=id, call=Call(id, "job", **call)._asdict(), wall=at)
    return ask + note("accepted", at + 0.001, "client", id=id)


def ran(id, at, took=1, fence=None, ended="done", lost=False):
    start = note("start", at, id=id, run=at, fences={"k": fence} if fence else {})
    stop = note("stop", at + took, id=id, run=at, ended=ended, lost=lost)
    return start + stop + note("ended", at + took, id=id) * (ended == "done")


def job(id, asked, start=None, *, a=0, **run):
    return sent(id, asked, a=a) + ran(id, start or asked + 0.01, **run)


def parked(id, at, key="k", delay=1):
    return note("deferred", at, id=id, key=key, reason="busy", position=1, delay=delay)


def skipped(id, at, reason, rival):
    return note("skipped", at, id=id, key="k", reason=reason, rival=rival)


def duplicate(id, at, rival):
    return sent(id, at)[:1] + [
        each | {"process": "client"} for each in skipped(id, at, "duplicate", rival)
    ]


def trouble(kind, began, until, process=None):
    return note("trouble", until, process, kind=kind, began=began)


def loss(at, reason="expired"):
    return note("lost", at, id="a", key="k", fence=1, reason=reason)


def gave_up(id, at):
    return note("ended", at, id=id, error="LockBusy", key="k")


def lose(at, ended="stopped", **outcome):
    run = ran("a", 0.01, at - 0.01, 1, ended, lost=True)[:2]
    return run + note("ended", at + 0.01, id="a", **outcome)


def cancelled(stops_at, **outcome):
    call = Call("a", "job", "in place", cancel_after=1)._asdict()
    run = ran("a", 0, stops_at, ended="stopped" if outcome else "done")[:2]
    return (
        note("ask", 0, id="a", call=call, wall=0) + run + note("ended", stops_at, id="a", **outcome)
    )


def broken(rules, records, standstill=float("inf")):
    application = Application(2, ({"job": Kind("job", tuple(rules))},))
    start = note("up", -5, version=0, slots=10) + note("ready", -5)
    start += note("up", -5, "client", version=0, slots=0)
    history = History(application, start + records + note("end", 500), Timing(0.01, standstill))
    return {each.promise for each in violations(history)}


LONG = job("a", 0, took=5, fence=1)
LOSER = sent("a", 0) + lose(5.01, error="LockLost")
UNAVAILABLE = sent("a", 0) + note("ended", 0.5, id="a", error="LockUnavailable")
UNAVAILABLE += trouble("cut", 0, 1)
PAUSER = sent("a", 0, pause=5) + ran("a", 0.01, 0.1, ended="retry after") + ran("a", 5.2)
STREAM = [each for n in range(30) for each in sent(f"s{n}", n / 2)]
STREAM += [
    each for n in range(29) for each in skipped(f"s{n}", n / 2 + 1, "superseded", f"s{n + 1}")
]

# The promise, the rules, a history that keeps it, and one that breaks it.
CASES = [
    ("one holder", [LOCK], LONG + job("b", 1, 5.1), LONG + job("b", 1, 4.9)),
    ("one holder", [CAP], LONG + job("b", 1), LONG + job("b", 1) + job("c", 1.5)),
    ("fences rise", [LOCK], LONG + job("b", 6, fence=2), LONG + job("b", 6, fence=1)),
    ("fences rise", [LOCK], job("a", 0, fence=2), job("a", 0, fence=2) + job("b", 6, fence=1)),
    (
        *("a live holder keeps its lock", [LOCK]),
        LOSER + loss(5.01) + trouble("cut", 3.9, 5, "worker"),
        LOSER + loss(5.01) + trouble("cut", 4.5, 5, "worker") + trouble("cut", 1, 5, "client"),
    ),
    ("a holder is stopped", [replace(LOCK, max_hold=4)], job("a", 0, took=4, fence=1), LONG),
    (
        *("a live holder keeps its lock", [replace(LOCK, max_hold=5)]),
        LOSER + loss(5.01, "max_hold"),
        sent("a", 0) + lose(4.9, error="LockLost") + loss(4.9, "max_hold"),
    ),
    (
        *("a holder is stopped", [LOCK]),
        sent("a", 0) + lose(5, "done", error="LockLost"),
        sent("a", 0) + lose(5, "done"),
    ),
    ("a cancellation arrives", [LOCK], cancelled(1, error="TimeoutError"), cancelled(1.5)),
    ("no self-deadlock", [LOCK], LONG, LONG + note("reentered", 1, id="a", key="k")),
    ("trouble is never silent", [LOCK], UNAVAILABLE + note("warned", 0.4), UNAVAILABLE),
    (
        *("a rate is exact", [RATE]),
        job("a", 0) + job("b", 1) + job("c", 2, 10.02),
        job("a", 0) + job("b", 1) + job("c", 2, 9.9),
    ),
    ("a pause holds", [replace(RATE, limit=9)], PAUSER + job("b", 1, 5.3), PAUSER + job("b", 1)),
    ("nothing is lost", [LOCK], sent("a", 0) + note("forgotten", 1, ids=["a"]), sent("a", 0)),
    (
        *("errors have causes", [LOCK]),
        UNAVAILABLE + note("warned", 0.4),
        UNAVAILABLE[:-1] + note("warned", 0.4),
    ),
    ("nothing piles up", [LOCK], LONG, LONG + note("left", 9, key="k")),
    ("waiting is not polling", [LOCK], LONG, LONG + note("restless", 9)),
    (
        *("a finished job is not run again", [LOCK]),
        LONG + ran("a", 9) + trouble("freeze", 5.02, 8, "worker"),
        LONG + ran("a", 9) + trouble("broker cut", 4, 8),
    ),
    (
        *("one job for a key", [replace(UNIQUE, until="expired", unique_for=3)]),
        job("a", 0) + job("b", 3.1),
        job("a", 0) + job("b", 2.9),
    ),
    (
        "only duplicates are dropped",
        [UNIQUE],
        job("a", 0, took=5) + duplicate("b", 4, "a"),
        job("a", 0, took=5) + duplicate("b", 6, "a"),
    ),
    (
        *("order holds", [ORDERED]),
        job("a", 0, 0.2) + job("b", 0.1, 1.3),
        job("a", 0, 0.7) + job("b", 0.1, 0.2, took=0.1),
    ),
    (
        *("only missing jobs are overtaken", [ORDERED]),
        job("a", 0, 0.5) + note("overtaken", 0.2, id="a") + trouble("freeze", 0, 0.4, "worker"),
        job("a", 0, 0.5) + note("overtaken", 0.2, id="a"),
    ),
    ("debounce waits for quiet", [DEBOUNCE], job("a", 0, 1.01), job("a", 0, 0.9)),
    (
        *("superseded until it starts", [DEBOUNCE]),
        job("a", 0, 1.01) + job("b", 1.1, 2.2),
        job("a", 0, 1.01) + job("b", 0.9, 2.2),
    ),
    (
        *("no older dispatch runs", [DEBOUNCE]),
        sent("a", 0) + job("b", 0.5, 1.6) + skipped("a", 1, "superseded", "b"),
        job("a", 0, 3) + job("b", 0.5, 1.6),
    ),
    (
        *("the last dispatch runs", [DEBOUNCE]),
        job("a", 0, 1.1) + job("b", 2, 3.1),
        job("a", 0, 1.1) + sent("b", 2) + skipped("b", 2.1, "superseded", "a"),
    ),
    (
        *("max_delay holds", [DEBOUNCE]),
        job("a", 0, 1.1),
        STREAM + ran("s29", 15.6),
    ),
    ("no idle room", [LOCK], LONG + job("b", 1, 5.9), LONG + job("b", 1, 6.2)),
    (
        "no idle room",
        [RATE],
        job("a", 0) + job("b", 1) + job("c", 2, 10.9),
        job("a", 0) + job("c", 2, 10.9),
    ),
    (
        *("no idle room", [LOCK]),
        job("a", 0, 9) + trouble("kill", 0.5, 0.5, "worker"),
        job("a", 0, 10) + trouble("kill", 0.5, 0.5, "worker"),
    ),
    (
        *("no idle room", [LOCK]),
        job("a", 0, 20) + note("hidden", 0.5, ids=["a"], seconds=30),
        job("a", 0, 20) + note("hidden", 0.5, ids=["a"], seconds=30) + parked("a", 2),
    ),
    (
        *("nobody starves", [LOCK]),
        LONG + job("b", 1, 5.1) + parked("b", 1.1) + job("c", 2, 6.2, took=3),
        LONG + job("b", 1, 8.2) + parked("b", 1.1) + job("c", 2, 5.1, took=3),
    ),
    (
        *("backoff is the longest", [replace(LOCK, backoff=5)]),
        LONG + job("b", 1, 5.1) + parked("b", 1.1, delay=5),
        LONG + job("b", 1, 5.1) + parked("b", 1.1, delay=6),
    ),
    (
        *("a wait ends", [PATIENT]),
        LONG + sent("b", 0.1) + parked("b", 0.2) + gave_up("b", 3.3),
        LONG + sent("b", 0.1) + parked("b", 0.2) + gave_up("b", 4.9),
    ),
    (
        *("only a busy key refuses", [PATIENT]),
        LONG + sent("b", 1) + parked("b", 1.1) + gave_up("b", 4.2),
        LONG + sent("b", 1) + parked("b", 1.1) + gave_up("b", 3.2),
    ),
]


@pytest.mark.parametrize(("promise", "rules", "kept", "not_kept"), CASES, ids=[e[0] for e in CASES])
def test_each_promise(promise, rules, kept, not_kept):
    assert broken(rules, kept) == set()
    assert broken(rules, not_kept) == {promise}


def test_the_page_lists_each_promise_that_is_checked():
    listed = re.findall(r' "([a-z_ -]+)"', (ROOT / "docs/simulator.md").read_text())
    assert {each[0] for each in CASES} | {"names decide nothing"} == set(listed)


def test_a_key_may_keep_room_for_one_older_job_and_no_more():
    def flood(limit):
        blocked = job("a", 0, took=9) + job("b", 1, 9.1) + job("c", 1.1, 10.2)
        late = job("d", 2, 8, a=1) + parked("d", 2.1)
        return broken([replace(LOCK, limit=limit), OTHER], blocked + late)

    assert (flood(2), flood(3)) == (set(), {"no idle room"})


def test_one_trouble_after_another_does_not_excuse_a_standstill_for_ever():
    records = job("a", 0, 20) + [e for n in range(20) for e in trouble("lost reply", n, n)]
    assert broken([LOCK], records) == set()
    assert broken([LOCK], records, standstill=10) == {"no idle room"}
    assert broken([LOCK], records + trouble("outage", 5, 16), standstill=10) == set()


def test_a_run_ends_with_the_child_process_that_had_it():
    cut_short, again = sent("a", 0) + ran("a", 0.01)[:1], job("b", 3) + ran("a", 4.1)
    assert "one holder" in broken([LOCK], cut_short + again)
    assert "one holder" not in broken([LOCK], cut_short + note("exited", 1) + again)


@pytest.mark.services
async def test_the_chaos_run_catches_a_lock_that_is_broken_on_purpose(framework, spawn):
    options = ("--seconds", 8, "--seed", 1, "--sabotage")
    run = spawn(Process(sys.executable, "-m", "testbed.chaos", framework, *options))
    assert await run.exited(timeout=110) == 1
    assert "one holder" in run.output
