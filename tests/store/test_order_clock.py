"""How long a line waits for an absent ordered job, at the script, with a clock that we set."""

import json
import subprocess
import sys
from itertools import count

import pytest

from aiolocks.store import script
from testbed.processes import ROOT
from testbed.servers import leftovers

from ..faults.test_mixed_versions import RELEASE
from .model import TURN
from .test_model import NEVER, PREFIX, SHARD, YEAR_2100, load

TIMEOUT, WEEK = 10_000, 7 * 24 * 3600 * 1000


class Line:
    """One key. Each step is taken by the current script, or by the one given as `by`."""

    def __init__(self, server):
        self.server, self.now, self.serials = server, YEAR_2100, count(1)
        self.sha, self.overtaken = load(server, script.source().decode()), []

    def run(self, name, *args, by=None, bodies=()):
        request = json.dumps([PREFIX, "me", "1@host", [], [[name, SHARD, *args]]])
        reply = self.server.client.evalsha(by or self.sha, 1, SHARD, request, *bodies, self.now)
        (result,), notices = json.loads(reply[0])
        assert type(result) is not dict, result
        self.overtaken += [each[3] for each in notices if each[0] == "overtaken"]
        return result

    def job(self, id, queue):
        timeouts = {"order_timeout": TIMEOUT, "patience": TIMEOUT}  # the second is 0.1.0's name
        return {"id": id, "job_id": id, "name": "job", "queue": queue, **timeouts}

    def send(self, ids, by=None):
        for id in ids:
            self.run("places.reserve", "k", self.job(id, "q"), 5000, by=by)
            self.run("places.expect", "k", id, False, by=by)

    def arrive(self, id, queue="q", by=None):
        """Returns the token if the job may start. Otherwise it is parked."""
        token = f"me{next(self.serials)}"
        args = (token, NEVER, 1, NEVER, False, self.job(id, queue))
        if type(self.run("locks.enter", "k", *args, by=by)) is str:
            return token
        args = (token, next(self.serials), id, queue, False, 0)
        self.run("places.park", "k", *args, by=by, bodies=["wake data"])
        return None

    def release(self, id, token, retry=False, by=None):
        self.run("locks.release", "k", token, next(self.serials), id, retry and 0, by=by)

    def runs(self, id, by=None):
        if token := self.arrive(id, by=by):
            self.release(id, token, by=by)
        return bool(token)

    def wait(self, passed, by=None):
        self.now += passed
        self.run("line.sweep", by=by)

    def work(self, passed):
        """A worker polls for that long."""
        for _ in range(passed // 500):
            self.wait(500)
            self.run("order.tend", "q", NEVER)


@pytest.fixture
def line(server):
    yield Line(server)
    assert not leftovers(server)


@pytest.fixture
def old(server, tmp_path):
    archive = subprocess.check_output(["git", "archive", RELEASE, "aiolocks/store"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)
    code = "import runpy; print(runpy.run_path('aiolocks/store/script.py')['source']().decode())"
    source = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    return load(server, source)


@pytest.mark.parametrize("jobs", ["abcdeF", "aBcDeFgHiJ"], ids=["together", "alternating"])
def test_five_missing_jobs_cost_one_timeout(line, jobs):
    arrived = [id for id in jobs if id.isupper()]
    line.send(jobs)
    assert not any(map(line.runs, arrived))
    line.work(TIMEOUT - 500)
    assert not line.overtaken
    line.work(500)
    assert all(map(line.runs, arrived))
    assert line.overtaken == [id for id in jobs if id.islower()]


def test_time_with_no_worker_does_not_count_when_a_later_job_comes_back_first(line):
    line.send("ab")
    assert not line.runs("b")
    for _ in range(5):
        line.wait(TIMEOUT)
        assert not line.runs("b")
        line.run("order.tend", "q", 0)
    assert line.runs("a")
    assert line.runs("b")


def test_places_that_nothing_claims_are_cleared_in_the_end(line):
    line.send("abcde")
    line.wait(TURN)
    line.wait(WEEK - TURN - 1)
    assert not line.overtaken
    line.wait(TURN)
    assert line.overtaken == list("abcde")


def test_a_line_is_cleared_after_the_workers_of_its_queues_have_gone_for_good(line):
    line.send("abc")
    line.wait(TURN)
    assert not line.arrive("b", "one")
    assert not line.arrive("c", "other")
    for _ in range(6):
        line.wait(WEEK)
    assert line.overtaken == list("abc")


def test_a_line_that_the_last_release_stored_goes_on_in_order(line, old):
    line.send("abcd", by=old)
    assert not line.runs("c", by=old)
    line.work(3 * TIMEOUT)
    assert not line.runs("d")
    assert all(map(line.runs, "abcd"))
    assert not line.overtaken


def test_a_job_that_the_last_release_sent_is_overtaken_if_it_never_comes(line, old):
    line.send("ab", by=old)
    assert not line.runs("b")
    line.work(2 * TIMEOUT)
    assert line.overtaken == ["a"]
    assert line.runs("b")


@pytest.mark.parametrize("ends_the_turn", ["old", "new"])
def test_the_last_release_does_not_take_a_missed_turn_for_a_timeout(line, old, ends_the_turn):
    line.send("ab")
    line.wait(TURN, by=old if ends_the_turn == "old" else None)
    assert not line.runs("b", by=old)
    assert line.runs("a", by=old)
    assert line.runs("b")


def test_a_try_that_the_last_release_ran_starts_the_timeout_afresh(line, old):
    line.send("ab")
    assert not line.runs("b")
    line.work(TIMEOUT - 1000)
    line.release("a", line.arrive("a", by=old), retry=True, by=old)
    line.work(TIMEOUT + 1000)  # the old script's turn, and a little more
    assert not line.overtaken
    assert all(map(line.runs, "ab"))
