"""The checker has to be able to fail. `make chaos` is the run itself."""

import sys

import pytest

from testbed.chaos.checker import History
from testbed.processes import Process


def job(job_id, at, fence, *, kind="ordered", took=1):
    held = {"key": "k", "fence": fence, "limit": 1, "began": at, "until": at + took}
    return [
        {"what": "sending", "id": job_id, "at": ord(job_id) / 1000, "kind": kind, "key": "k"},
        {"what": "accepted", "id": job_id, "at": 0.5},
        {"what": "held", "id": job_id, "at": at + took, **held},
        {"what": "done", "id": job_id, "at": at + took},
    ]


def dropped(at, holder):
    return [
        {"what": "sending", "id": "z", "at": at, "kind": "unique", "key": "k"},
        {"what": "skipped", "id": "z", "at": at, "holder": holder},
    ]


@pytest.mark.parametrize(
    ("records", "text"),
    [
        (job("a", 1, 1) + job("b", 3, 2) + job("c", 5, 3, kind="unique") + dropped(4, "c"), None),
        (job("a", 1, 1, took=5, kind="plain") + job("b", 3, 2), "too many holders"),
        (job("a", 1, 2) + job("b", 3, 1), "fell"),
        (job("a", 1, 1) + job("b", 3, 1), "twice"),
        (job("a", 1, 1)[:2], "neither ran nor failed"),
        (job("a", 1, 1, kind="unique") + dropped(60, "a"), "not alive"),
        (dropped(1, "nobody"), "not alive"),
        (job("a", 3, 2) + job("b", 1, 1), "began before"),
        ([{"what": "left", "id": "a key", "at": 1}], "left behind"),
    ],
)
def test_each_rule(records, text):
    found = History(records).violations()
    assert found == [] if text is None else len(found) == 1 and text in found[0]


@pytest.mark.services
async def test_a_lock_that_is_broken_on_purpose_is_caught(framework, spawn):
    options = ("--seconds", 8, "--seed", 1, "--sabotage")
    run = spawn(Process(sys.executable, "-m", "testbed.chaos", framework, *options))
    assert await run.exited(timeout=110) == 1
    assert "too many holders" in run.output
