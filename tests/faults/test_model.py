"""The Lua against a small model. The script runs on a real server, with a clock that we set."""

import itertools
import json
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from aiolocks.store import script
from testbed.servers import leftovers

SHARD, KEY, QUEUE, TURN = "aiolocks:v1:{ma}:", "k", "queue", 2000
YEAR_2100 = 4_102_444_800_000


@dataclass(eq=False)
class Entry:
    id: str
    ticket: int
    limit: int
    token: str | None  # None while parked
    deadline: int
    is_job: bool


class Model:
    def __init__(self):
        self.now = YEAR_2100
        self.holders, self.line, self.turns = [], [], []
        self.late = False

    def has_room(self, limit):
        inside = self.holders + self.turns
        return len(inside) < min([limit, *(each.limit for each in inside)])

    def settle(self):
        missed = [each for each in self.turns if each.deadline <= self.now]
        self.holders = [each for each in self.holders if each.deadline > self.now]
        self.turns = [each for each in self.turns if each not in missed]
        alive = [each for each in self.line if not each.token or each.deadline > self.now]
        self.line = sorted(alive + missed, key=lambda each: each.ticket)
        self.late = self.late or bool(missed)
        for entry in self.next_up():
            if not self.has_room(entry.limit):
                break
            self.line.remove(entry)
            (self.holders if entry.token else self.turns).append(entry)
            entry.deadline = entry.deadline if entry.token else self.now + TURN

    def next_up(self):
        return [each for each in self.line if not (each.is_job and self.late)]

    def enter(self, entry, token, ttl):
        entry.token, entry.deadline = token, self.now + ttl
        if entry in self.turns:
            self.turns.remove(entry)
            self.holders.append(entry)
        elif entry not in self.holders:
            self.line += [entry] * (entry not in self.line)
            self.settle()
            if entry.is_job and self.late:
                if self.has_room(entry.limit) and not self.next_up():
                    self.line.remove(entry)
                    self.holders.append(entry)
                self.late = False
                self.settle()
        return entry in self.holders

    def leave(self, entry):
        held = entry in self.holders
        for group in (self.holders, self.line):
            group[:] = [each for each in group if each is not entry]
        self.settle()
        return held


ttls, limits, picks = (
    st.sampled_from([1000, 5000]),
    st.sampled_from([1, 1, 2, 3]),
    st.integers(0, 50),
)


class Machine(RuleBasedStateMachine):
    def __init__(self, client, sha):
        super().__init__()
        client.flushall()
        self.client, self.sha, self.model = client, sha, Model()
        self.serials, self.entries, self.fences, self.granted = itertools.count(1), [], {}, set()

    def send(self, name, *args, body=()):
        request = json.dumps(["aiolocks:v1:", "me", "1@host", [], [[name, SHARD, *args]]])
        reply = self.client.evalsha(self.sha, 1, SHARD, request, *body, self.model.now)
        (result,), notes = json.loads(reply[0])
        self.granted |= {note[1] for note in notes if note[0] == "grant"}
        return result, notes

    def twice(self, *operation, **options):
        """As if the first reply had been lost."""
        first, second = (self.send(*operation, **options)[0] for _ in range(2))
        assert first == second or (type(first) is type(second) is list)
        return second

    def pick(self, index, entries):
        return entries[index % len(entries)]

    def enter(self, entry, ttl, stay, token):
        job = entry.is_job and {
            "id": entry.id,
            "name": f"job{entry.limit}",
            "job_id": entry.id,
            "queue": QUEUE,
        }
        ticket = str(entry.ticket) if entry.ticket < 2**60 else False
        reply = self.twice("locks.enter", KEY, token, ttl, entry.limit, stay, ticket, job)
        if type(reply) is list:
            entry.ticket = int(reply[0])
        else:
            self.granted.add(token)
        assert self.model.enter(entry, token, ttl) == (type(reply) is str)
        return type(reply) is str

    def new(self, limit, is_job):
        self.entries.append(
            entry := Entry(f"me{next(self.serials)}", 2**60, limit, None, 0, is_job)
        )
        return entry

    def park(self, entry):
        place = (entry.id, QUEUE, entry.id, 10**6)
        assert self.twice("places.park", KEY, entry.token, next(self.serials), *place, body=["m"])
        entry.token = None

    def release(self, entry):
        held = self.twice("locks.release", KEY, entry.token, next(self.serials), entry.id, False)
        assert held == self.model.leave(entry)
        self.entries.remove(entry)
        self.twice("messages.forget", entry.id)

    def present(self):
        return [each for each in self.entries if each.token]

    def parked(self):
        return [each for each in self.entries if not each.token]

    @rule(ttl=ttls, limit=limits)
    def acquire_or_wait(self, ttl, limit):
        entry = self.new(limit, is_job=False)
        self.enter(entry, ttl, ttl, entry.id)

    @rule(ttl=ttls, limit=limits)
    def try_once(self, ttl, limit):
        entry = self.new(limit, is_job=False)
        if not self.enter(entry, ttl, 0, entry.id):
            self.model.leave(entry)
            self.entries.remove(entry)

    @rule(ttl=ttls, limit=limits)
    def run_or_park(self, ttl, limit):
        entry = self.new(limit, is_job=True)
        if not self.enter(entry, ttl, ttl, entry.id):
            self.park(entry)

    @precondition(parked)
    @rule(index=picks, ttl=ttls, gives_up=st.booleans(), when_called=st.booleans())
    def wake(self, index, ttl, gives_up, when_called):
        entry = self.pick(index, (when_called and self.model.turns) or self.parked())
        if not self.enter(entry, ttl, ttl, f"me{next(self.serials)}"):
            self.release(entry) if gives_up else self.park(entry)

    @precondition(lambda self: [e for e in self.present() if not e.is_job and e.ticket < 2**60])
    @rule(index=picks, ttl=ttls)
    def heartbeat(self, index, ttl):
        entry = self.pick(index, [e for e in self.present() if not e.is_job and e.ticket < 2**60])
        if entry not in self.model.holders:
            self.fences.pop(entry.token, None)
        self.enter(entry, ttl, ttl, entry.token)

    @precondition(present)
    @rule(index=picks, ttl=ttls, exactly=st.booleans())
    def renew(self, index, ttl, exactly):
        entry = self.pick(index, self.present())
        held = entry in self.model.holders
        assert self.twice("locks.renew", KEY, entry.token, ttl, exactly) == held
        if held:
            entry.deadline = max(self.model.now + ttl, 0 if exactly else entry.deadline)

    @precondition(present)
    @rule(index=picks)
    def release_or_give_up(self, index):
        self.release(self.pick(index, self.present()))

    @precondition(lambda self: self.model.holders)
    @rule(index=picks)
    def force(self, index):
        entry = self.pick(index, self.model.holders)
        assert self.twice("operator.force", KEY, "lock:", [entry.token], next(self.serials))
        self.model.leave(entry)

    @rule(passed=st.sampled_from([1, 999, 1000, 2000, 4000]))
    def expire(self, passed):
        self.model.now += passed
        self.twice("line.sweep")
        self.model.settle()

    @invariant()
    def holders_agree_and_fences_rise(self):
        rows = self.send("operator.inspect", KEY, "lock:")[0][0]
        expected = [(each.token, each.deadline - self.model.now) for each in self.model.holders]
        assert [(row[0], row[6]) for row in rows] == expected
        for token, fence, *_ in rows:
            assert token in self.granted, "a holder was never told"
            if token not in self.fences:
                assert int(fence) > self.fences.get("last", 0)
                self.fences |= {token: int(fence), "last": int(fence)}
            assert self.fences[token] == int(fence)

    @invariant()
    def lines_agree_and_each_turn_has_its_call(self):
        rows = {int(row[0]): row[1] for row in self.send("operator.list_line", KEY, 1000)[0] or ()}
        waiting = {each.ticket: each for each in self.model.line + self.model.turns}
        dead = {ticket for ticket in rows.keys() - waiting.keys() if rows[ticket] == "present"}
        assert rows.keys() - dead == waiting.keys()
        for entry in self.model.turns:
            assert self.client.zscore(f"{SHARD}calls:{QUEUE}", entry.id) <= self.model.now

    def teardown(self):
        while self.entries:
            entry = self.entries[0]
            if not entry.token:
                self.enter(entry, 1000, 1000, f"me{next(self.serials)}")
            self.release(entry)
        self.holders_agree_and_fences_rise()
        # By its own clock, the server has not reached the expiry of lapsed records.
        assert not [name for name in leftovers(self) if self.client.ttl(name) == -1]


def test_the_lua_does_what_the_model_does(server):
    source, clock = script.source().decode(), "redis.call('TIME')"
    assert source.count(clock) == 1
    sha = server.client.script_load(source.replace(clock, "{ 0, ARGV[#ARGV] * 1000 }"))
    quick = settings(
        max_examples=60, stateful_step_count=40, derandomize=True, database=None, deadline=None
    )
    run_state_machine_as_test(lambda: Machine(server.client, sha), settings=quick)
