"""Random batches against the promises in model.py, with a clock that we set.

They run on a real server and on the one in memory, so that the two cannot drift apart.
Every batch is sent twice, as after a lost reply, and mixes in operations that have to fail.
"""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import count
from math import inf
from random import Random

import pytest

from aiolocks.store import script
from testbed.servers import leftovers

from .model import ORDER_TIMEOUT, TURN, Broken, ClaimModel, LockModel, Waiter, promise

PREFIX, SHARD = "aiolocks:v1:", "aiolocks:v1:{ma}:"
KEYS, QUEUES, SERVED = ("mixed", "unordered"), ("near", "far"), ["near"]
YEAR_2100, NEVER = 4_102_444_800_000, 10**9
WAITING = ("sending", "waiting", "parked")
SEEDS, BATCHES = 40, 60

DAMAGE = [
    ("LPUSH", "lock:bad-type", "x"),
    ("SET", "lock:bad-value", "x"),
    ("SET", "waiters:bad-waiters", "x"),
    ("SET", "lane:ordered:bad-lane", "x"),
    ("LPUSH", "claim:bad-type", "x"),
    ("SET", "calls:bad-queue", "x"),
]


@dataclass
class Operation:
    name: str
    args: tuple
    check: object = None  # takes the result, and tells the model; None if it has to fail
    keys: tuple = ()  # the locks to look at afterwards
    body: str | None = None
    asker: tuple | None = None  # the token and ttl of an entrant
    then: object = None  # takes the result that the caller hears, which is the second


@dataclass
class Caller:
    id: str
    key: str
    name: str | None = None
    queue: str | None = None
    ordered: bool = False
    stays_queued: bool = False
    state: str = "away"  # or sending, waiting, holding, parked, dropped, told, leaving
    token: str | None = None
    ticket: float = inf

    def job(self):
        job = {"id": self.id, "name": self.name, "job_id": self.id, "queue": self.queue}
        order = {"order_timeout": ORDER_TIMEOUT, "stays_queued": self.stays_queued}
        return bool(self.queue) and job | (order if self.ordered else {})

    def waiter(self):
        place = {"ticket": self.ticket, "lost_its_place": self.ticket < inf}
        return Waiter(self.id, self.name, self.queue, self.ordered, **place)


class History:
    def __init__(self, server, sha, seed, seen):
        self.server, self.client, self.sha, self.seen = server, server.client, sha, seen
        self.random, self.serials, self.now = Random(seed), count(1), YEAR_2100
        self.locks = {key: LockModel(lambda: self.now) for key in KEYS}
        self.claim = ClaimModel(lambda: self.now)
        self.limits = {"report": self.pick(1, 2, 4), "export": self.pick(2, 3)}
        self.callers, self.by_ticket, self.receipts, self.called = {}, {}, set(), set()
        self.swept, self.log = True, []

    def pick(self, *choices):
        return self.random.choice(choices)

    def new_id(self):
        return f"me{next(self.serials)}"

    def play(self):
        self.client.flushall()
        for command, name, value in DAMAGE:
            self.client.execute_command(command, SHARD + name, value)
        damaged = self.dump_damaged()
        for _ in range(BATCHES):
            self.send(self.random_batch())
            if self.random.random() < 0.25:
                self.wait(self.pick(1, 60, 999, 1000, TURN, ORDER_TIMEOUT))
            if self.random.random() < 0.1:  # a deploy
                self.limits[self.pick(*self.limits)] = self.pick(1, 2, 4)
        if self.pick(True, False):
            self.stop_workers()
        self.drain()
        promise(self.dump_damaged() == damaged, "a failed operation changes nothing")
        self.client.delete(*damaged)
        # By its own clock, the server has not reached the expiry of lapsed records.
        left = [name for name in leftovers(self.server) if self.client.ttl(name) == -1]
        left += self.client.keys("*dropped:*")
        promise(not left, f"nothing is left behind: {left}")

    def dump_damaged(self):
        return {name: self.client.dump(name) for name in self.client.keys("*bad-*")}

    def wait(self, passed):
        self.now, self.swept = self.now + passed, False

    def stop_workers(self):
        """Everybody falls silent, and a newcomer still gets each lock."""
        sending = sum(each.state == "sending" for each in self.callers.values())
        until = self.now + 5000 + TURN * (sending + 5)
        newcomers = [self.add(Caller(self.new_id(), key)) for key in KEYS]
        self.send([self.enter(each, NEVER, NEVER) for each in newcomers])
        while not all(each.token in self.locks[each.key].holders for each in newcomers):
            promise(self.now < until, "stopped workers do not block a lock")
            self.wait(1000)
            self.send([self.sweep()])

    def drain(self):
        """No more work comes, and a parked job comes back only if it is called."""
        self.called.clear()
        for _ in range(100):
            batch = [self.sweep(), *map(self.take, QUEUES)]
            for caller in list(self.callers.values()):
                has_place = caller.id in self.locks[caller.key].line
                if caller.state in ("waiting", "holding"):
                    batch.append(self.release(caller))
                elif caller.state in ("dropped", "told", "leaving"):
                    batch.append(self.next_step(caller))
                elif caller.state != "parked" or caller.id in self.called or not has_place:
                    batch.append(self.enter(caller, 5000, 5000))
            self.send(batch)
            if not self.callers:
                return
            self.wait(500)
        promise(False, "every parked job is called in the end")

    # Sending and checking

    def send(self, batch):
        batch = [Operation("", (), keys=KEYS), *batch]
        self.run(batch)
        for operation, result in zip(batch, self.run(batch), strict=True):
            if operation.then:
                operation.then(result)

    def run(self, batch):
        sent = []
        for operation in batch:
            sent += [[operation.name, SHARD, *operation.args]] if operation.name else []
            for key in operation.keys:
                sent += [["operator.inspect", SHARD, key, "lock:"]]
                sent += [["operator.list_line", SHARD, key, 1000]]
        request = json.dumps([PREFIX, "me", "1@host", SERVED, sent])
        bodies = [each.body for each in batch if each.body]
        reply, *bodies = self.client.evalsha(self.sha, 1, SHARD, request, *bodies, self.now)
        replies, notices = json.loads(reply)
        replies = iter(replies)
        results = [self.check(operation, replies) for operation in batch]
        self.check_notices(notices, bodies)
        return results

    def check(self, operation, replies):
        result = next(replies) if operation.name else None
        failed = type(result) is dict
        self.log.append(f"{self.now - YEAR_2100} {operation.name} {operation.args} -> {result}")
        if operation.check:
            promise(not failed, f"trouble stays with its caller: {result}")
            operation.check(result)
        elif operation.name and not (operation.keys and result is False):  # it no longer waited
            promise(failed and "WRONGTYPE" in result["error"], "a failure names its cause")
        self.seen["failed" if failed else operation.name] += 1
        for key in operation.keys:
            (holders, _), rows = next(replies), next(replies) or ()
            holders = {row[0]: (int(row[1]), row[6]) for row in holders}
            rows = {row[4] or self.by_ticket[row[0]]: (int(row[0]), row[1]) for row in rows}
            lock = self.locks[key]
            self.log.append(f"    {key}: held by {holders}, with the line {rows}")
            lock.observe(holders, rows, operation.asker)
            if operation.asker:
                fence = holders.get(operation.asker[0], [None])[0]
                heard = int(result) if type(result) is str else None
                promise(heard == fence, "an entrant is told the truth")
            if self.swept:
                lock.check_that_nobody_waits_for_nothing()
            self.seen["shared"] += len(holders) > 1
            self.seen["missed turn"] += lock.turn_was_missed
        return result

    def check_notices(self, notices, bodies):
        told = {(each[1], int(each[2])) for each in notices if each[0] == "grant"}
        for lock in self.locks.values():
            promise(told >= set(lock.granted), "a waiter is told of its grant")
            lock.granted.clear()
        for kind, *details in notices:
            self.seen[kind] += 1
            if kind == "call":
                queue, _, _, _, id, _, index = details
                # An ordered job that has never been parked is called with no body.
                bodies_allowed = [f"body of {id}", *[""] * self.callers[id].ordered]
                promise(bodies[index - 1] in bodies_allowed, "a job gets its own body back")
                promise(queue == self.callers[id].queue, "a job is called on its own queue")
                self.called.add(id)

    def check_receipt(self, receipt, result, happened):
        if happened:
            self.receipts.add(receipt)
        promise(result == (receipt in self.receipts), "a repeat reports what the first run did")

    # Choosing what to send

    def random_batch(self):
        callers = list(self.callers.values())
        batch = [self.next_step(each) for each in callers if self.random.random() < 0.35]
        batch += [self.newcomer() for _ in range(self.pick(0, 1, 2) if len(callers) < 12 else 0)]
        batch += [self.doomed() for _ in range(self.pick(0, 1, 2))]
        extras = [(0.6, self.sweep), (0.3, self.take), (0.5, self.use_claim), (0.1, self.force)]
        extras += [(0.8, self.tend)]
        batch += [make() for chance, make in extras if self.random.random() < chance]
        self.random.shuffle(batch)
        return batch

    def add(self, caller):
        return self.callers.setdefault(caller.id, caller)

    def newcomer(self):
        kind = self.pick("coroutine", "try", "job", "job", "job", "ordered", "ordered")
        caller = self.add(Caller(self.new_id(), "mixed" if kind == "ordered" else self.pick(*KEYS)))
        if kind in ("job", "ordered"):
            caller.ordered, caller.stays_queued = kind == "ordered", self.pick(True, False)
            caller.name = "ordered" if caller.ordered else self.pick(*self.limits)
            caller.queue = self.pick(*QUEUES)
        if caller.ordered and self.pick(True, True, False):
            return self.reserve(caller)
        ttl = self.pick(1000, 5000)
        return self.enter(caller, ttl, 0 if kind == "try" else ttl)

    def next_step(self, caller):
        ttl = self.pick(1000, 5000)
        enter, release = lambda: self.enter(caller, ttl, ttl), lambda: self.release(caller)
        park, renew = lambda: self.park(caller), lambda: self.renew(caller, ttl)
        retry = lambda: self.release(caller, keep_place=caller.ordered)  # noqa: E731
        misparked = lambda: self.park_in_a_damaged_queue(caller)  # noqa: E731
        if caller.queue and caller.state in WAITING and self.random.random() < 0.06:
            return self.pick(self.skip, self.drop)(caller)
        keep_room = lambda: self.keep_room(caller)  # noqa: E731
        steps = {
            "sending": [lambda: self.confirm(caller), enter],
            "away": [enter],
            "waiting": [enter, enter, release, *[park, park, park, misparked] * bool(caller.queue)],
            "holding": [release, release, retry, renew, *[keep_room] * (not caller.ordered)],
            "parked": [enter] * 9 + [lambda: self.dismiss(caller)],
            "dropped": [lambda: self.hear_of_drop(caller)],
            "told": [lambda: self.dismiss(caller, "left")],
            "leaving": [lambda: self.forget(caller)],
        }
        return self.pick(*steps[caller.state])()

    # Operations

    def about(self, caller, name, args, check, state=None, **more):
        if state:
            more["then"] = lambda result: result and setattr(caller, "state", state)
        return Operation(name, (caller.key, *args), check, (caller.key,), **more)

    def enter(self, caller, ttl, presence):
        if caller.state != "waiting":
            caller.token = self.new_id() if caller.queue else caller.id
        lock, token = self.locks[caller.key], caller.token
        limit = 1 if caller.ordered else self.limits.get(caller.name) or self.pick(1, 2, 3, 3)
        if caller.id in self.called:  # in a rolling deploy, the next worker may be stricter
            limit = self.pick(limit, 1)
        self.called.discard(caller.id)

        def check(result):
            if type(result) is list:
                self.by_ticket[result[0]] = caller.id
            if presence or type(result) is str:
                lock.arrive(caller.waiter(), token, limit, presence)

        def then(result):
            if type(result) is str:
                caller.state = "holding"
            else:
                caller.state, caller.ticket = "waiting" if presence else "leaving", int(result[0])

        ticket = caller.ticket < inf and str(caller.ticket)
        args = (token, ttl, limit, presence, ticket, caller.job())
        return self.about(caller, "locks.enter", args, check, asker=(token, ttl), then=then)

    def renew(self, caller, ttl):
        lock, exactly = self.locks[caller.key], self.pick(True, False)

        def check(result):
            promise(result == lock.renew(caller.token, ttl, exactly), "only a holder renews")

        return self.about(caller, "locks.renew", (caller.token, ttl, exactly), check)

    def release(self, caller, keep_place=False):
        lock, receipt = self.locks[caller.key], next(self.serials)
        caller.state = "away" if keep_place else "leaving"

        def check(result):
            self.check_receipt(receipt, result, lock.release(caller.id, caller.token, keep_place))

        args = (caller.token, receipt, caller.id, keep_place and 0)
        return self.about(caller, "locks.release", args, check)

    def park(self, caller):
        lock, receipt = self.locks[caller.key], next(self.serials)
        message = not caller.stays_queued and caller.id

        def check(result):
            waiter = lock.line.get(caller.id)
            # One that has lapsed may or may not have been marked absent yet.
            if result or not waiter or waiter.present_until > self.now:
                parked = lock.park(caller.id, caller.token, bool(message))
                self.check_receipt(receipt, result, parked)

        args = (caller.token, receipt, caller.id, caller.queue, message, NEVER)
        return self.about(caller, "places.park", args, check, "parked", body=f"body of {caller.id}")

    def park_in_a_damaged_queue(self, caller):
        args = (caller.key, caller.token, next(self.serials), caller.id, "bad-queue", "bad-id", 0)
        return Operation("places.park", args, keys=(caller.key,), body="never stored")

    def reserve(self, caller):
        lock, grace = self.locks[caller.key], self.pick(1000, 5000)

        def check(_):
            lock.reserve(caller.waiter(), grace)

        return self.about(caller, "places.reserve", (caller.job(), grace), check, "sending")

    def confirm(self, caller):
        def check(_):
            self.locks[caller.key].confirm(caller.id)

        return self.about(caller, "places.expect", (caller.id, False), check, "away")

    def dismiss(self, caller, why="gone"):
        def check(_):
            self.locks[caller.key].release(caller.id, None)

        return self.about(caller, "places.dismiss", (caller.id, why), check, "leaving")

    def keep_room(self, caller):
        def check(_):
            self.locks[caller.key].keep_room(caller.token, TURN)

        args = (caller.token, caller.id, TURN)
        return self.about(caller, "places.keep_room", args, check, "away")

    def skip(self, caller):
        lock, receipt = self.locks[caller.key], next(self.serials)

        def check(result):
            waiter = lock.line.get(caller.id) if lock.is_waiting(caller.id) else None
            # One that has lapsed may or may not have been marked absent yet.
            absent = waiter and (not waiter.token or (result and waiter.present_until <= self.now))
            self.check_receipt(receipt, result, absent)
            if absent:
                lock.release(caller.id, None)

        return self.about(caller, "operator.skip", (caller.id, receipt), check)

    def drop(self, caller):
        lock, receipt = self.locks[caller.key], next(self.serials)

        def check(result):
            waiting = lock.is_waiting(caller.id)
            self.check_receipt(receipt, result, waiting)
            if waiting:
                lock.release(caller.id, None)

        return self.about(caller, "operator.drop", (caller.id, receipt), check, "dropped")

    def hear_of_drop(self, caller):
        def check(result):
            promise(result == "dropped", "a dropped job does not run")

        ticket = caller.ticket < inf and str(caller.ticket)
        args = (self.new_id(), 1000, 1, 1000, ticket, caller.job())
        return self.about(caller, "locks.enter", args, check, "told")

    def forget(self, caller):
        def then(_):
            del self.callers[caller.id]

        return Operation("messages.forget", (caller.id,), bool, (caller.key,), then=then)

    def force(self):
        key, receipt = self.pick(*KEYS), next(self.serials)
        token = self.pick(*self.locks[key].holders or ["nobody"])

        def check(result):
            self.check_receipt(receipt, result, self.locks[key].force(token))

        return Operation("operator.force", (key, "lock:", [token], receipt), check, (key,))

    def sweep(self):
        return Operation("line.sweep", (), lambda _: setattr(self, "swept", True), KEYS)

    def tend(self):
        up_for = self.pick(0, 500, NEVER, NEVER)

        def check(_):
            self.locks["mixed"].tend(up_for)

        return Operation("order.tend", (self.pick(*QUEUES), up_for), check, ("mixed",))

    def take(self, queue=None):
        return Operation("calls.take", (queue or self.pick(*QUEUES), 100), bool)

    def use_claim(self):
        id, other = self.pick("a", "b", "c"), self.pick("a", "b", "")
        owner, expected = self.pick("sending", "queued"), self.pick("sending", "queued", False)
        if self.pick(True, False):
            args = (id, expected, owner, self.pick(0, 0, 5000))
            return Operation(
                "claims.pass_claim", ("mixed", *args), lambda _: self.claim.pass_on(*args)
            )

        def check(result):
            rival = None if result is True else (result[0][0], result[1])
            promise(rival == self.claim.claim(id, owner, 1000, other), "a claim has one holder")

        return Operation("claims.claim", ("mixed", {"id": id}, owner, 1000, other), check)

    def doomed(self):
        key, id = self.pick("bad-type", "bad-value"), self.new_id()
        line = self.pick(key, "bad-waiters", "bad-lane")
        job = Caller(id, line, "ordered", "near", ordered=True).job()
        return self.pick(
            Operation("locks.enter", (key, id, 1000, 1, 1000)),
            Operation("locks.enter", (line, id, 1000, 1, 1000, False, job)),
            Operation("locks.renew", (key, id, 1000, False)),
            Operation("locks.release", (key, id, next(self.serials))),
            Operation("places.reserve", (line, job, 1000)),
            Operation("places.park", (key, id, 0, id, "near", id, 0), body="never stored"),
            Operation("messages.store", (id, "bad-queue", id, False, 0), body="never stored"),
            Operation("claims.claim", ("bad-type", job, "sending", 1000, "")),
        )


def replace_once(text, old, new):
    assert text.count(old) == 1, f"the script no longer has exactly one {old!r}"
    return text.replace(old, new)


def load(server, source):
    source = replace_once(source, "redis.call('TIME')", "{ 0, ARGV[#ARGV] * 1000 }")
    return server.client.script_load(source)


def play(server, source):
    """Returns how often each kind of thing happened."""
    sha, seen = load(server, source), Counter()
    for seed in range(SEEDS):
        history = History(server, sha, seed, seen)
        try:
            history.play()
        except Broken as error:
            error.add_note("\n".join([f"Seed {seed} ended with:", *history.log[-30:]]))
            raise
    return seen


def test_the_script_keeps_its_promises(server):
    seen = play(server, script.source().decode())
    rare = ("failed", "shared", "missed turn", "grant", "call", "overtaken", "lost")
    rare += ("order.tend", "operator.skip", "operator.drop", "places.keep_room")
    assert all(seen[each] > SEEDS for each in rare), seen


def test_an_ordered_job_that_gives_up_after_its_presence_lapsed_leaves_the_line(server):
    history = History(server, load(server, script.source().decode()), 0, Counter())
    job = history.add(Caller("job", "mixed", "ordered", "near", ordered=True))
    holder = history.add(Caller("me", "mixed"))
    history.send([history.enter(holder, 5000, 5000), history.enter(job, 1000, 1000)])
    history.wait(1000)
    history.send([history.release(holder)])
    history.send([history.release(job)])
    assert not server.client.keys("*waiters*")


SABOTAGE = {
    "limits": ("return taken < lock.strictest", "return true"),
    "order": ("waiter.ticket < first.ticket", "waiter.ticket > first.ticket"),
    "order_timeout": ("return since + state.timeout - state.clock", "return since - state.clock"),
    "uptime": ("math.min(up_for, LONGEST_TICK_MS)", "LONGEST_TICK_MS"),
    "ordered turn": (
        "need('order').await(lock, waiter)",
        "waiters.end_turn(lock, waiter.id) need('order').miss_turn(lock, waiter)",
    ),
    "drop": ("if was_in_line and need(", "if false and need("),
    "kept room": ("limit = holder.limit }, NOW + ms)", "limit = holder.limit }, NOW)"),
    "receipts": ("~= nil and sign(receipt)", "~= nil and false"),
}


@pytest.mark.parametrize("server", ["real"], indirect=True)  # one is enough, and it is the faster
@pytest.mark.parametrize("part", SABOTAGE)
def test_a_sabotaged_script_is_caught(server, part):
    # A script that merely crashes would prove little.
    with pytest.raises(Broken, match=r"^(?!trouble)"):
        play(server, replace_once(script.source().decode(), *SABOTAGE[part]))
