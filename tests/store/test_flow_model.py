"""Random histories of rates and debounce, with a clock that we set.

They run on a real server and on the one in memory, so that the two cannot drift apart.
Every batch is sent twice, as after a lost reply. Each caller is a generator that yields an
operation and is sent its result, or yields the number of rounds for which it is away.
"""

import json
from collections import Counter
from itertools import count, pairwise
from math import inf
from random import Random

import pytest

from aiolocks.store import script
from testbed.servers import leftovers

from .model import TURN, Broken, promise
from .test_model import NEVER, PREFIX, SHARD, YEAR_2100, replace_once

KEY, MS = "k", 1000  # the clock counts microseconds
SHORT, LONG, PAGE = 20_000, 50_000, 200  # logs expire by the real clock, so windows are long
ROUND = 100  # ms, in a history of debounce


class History:
    def __init__(self, server, sha, seed, seen):
        self.server, self.sha, self.seed, self.seen = server, sha, seed, seen
        self.random, self.serials, self.now = Random(seed), count(1), YEAR_2100 * MS
        self.callers, self.log, self.called = {}, [], set()

    def pick(self, *choices):
        return self.random.choice(choices)

    def add(self, caller):
        self.callers[caller] = next(caller)

    def run(self, batch):
        sent = [[name, SHARD, *args] for name, *args in batch]
        bodies = ["wake" for name, *_ in batch if name == "places.park"]
        request = json.dumps([PREFIX, "me", "1@host", ["queue"], sent])
        reply = self.server.client.evalsha(self.sha, 1, SHARD, request, *bodies, self.now)
        results, notices = json.loads(reply[0])
        self.called |= {notice[5] for notice in notices if notice[0] == "call"}
        for operation, result in zip(batch, results, strict=True):
            self.log.append(f"{self.now - YEAR_2100 * MS} {operation} -> {result}")
            promise(type(result) is not dict, f"trouble: {result}")
        return results

    def play_round(self):
        active = [each for each, step in self.callers.items() if type(step) is tuple]
        self.random.shuffle(active)
        results = self.send([self.callers[each] for each in active])
        results = dict(zip(active, results, strict=True))
        for caller, step in list(self.callers.items()):
            try:
                is_away = type(step) is int and step > 1
                self.callers[caller] = step - 1 if is_away else caller.send(results.get(caller))
            except StopIteration:
                del self.callers[caller]


class Rates(History):
    def __init__(self, *args):
        super().__init__(*args)
        self.scale = 150 if self.seed % 5 == 0 else 1
        self.limits = {SHORT: 4 * self.scale, LONG: 8 * self.scale}
        self.charges, self.paused = {}, 0  # token -> when, and the cost for each period
        self.line, self.demands, self.present, self.kept = {}, {}, {}, {}

    def play(self):
        for number in range(70):
            if self.scale > 1 and number % 40 == 0:
                self.burst()
            if len(self.callers) < 8:
                self.add(self.pick(*[self.caller] * 9, self.operator)())
            if self.random.random() < 0.05:  # a deploy
                self.limits[self.pick(SHORT, LONG)] = self.pick(3, 4, 8) * self.scale
            self.play_round()
            self.pass_time()
        for _ in range(300):
            if self.callers:
                self.now += self.pick(1, 1, 1, 5000) * MS
                self.play_round()
        promise(not self.callers, "everybody is served in the end")
        self.now += 2 * LONG * MS
        self.send([("rates.pause", KEY, 0, next(self.serials))])  # saves the record once more
        client = self.server.client
        left = [each for each in leftovers(self.server) if ":log:" not in each]
        left += [each for each in client.keys("*:log:*") if client.ttl(each) == -1]
        promise(not left, f"nothing is left behind: {left}")

    def pass_time(self):
        edges = [at + per * MS for at, costs in self.charges.values() for per in costs]
        edge = min((each for each in [*edges, self.paused] if each > self.now + 1), default=None)
        if edge and self.random.random() < 0.2:
            self.now = edge + self.pick(-1, 0, 0, 1, MS)
            self.seen["edge"] += 1
        else:
            self.now += self.pick(0, 1, 999, 60 * MS, 700 * MS, TURN * MS)

    def burst(self):
        """More than a page of charges leave the window at once, while a later one stays."""
        for size in (PAGE + 50, 1):
            tokens = [f"me{next(self.serials)}" for _ in range(size)]
            demand = [[per, limit, self.pick(1, 2)] for per, limit in self.limits.items()]
            self.send([self.enter(each, each, demand, 0, False) for each in tokens])
            self.now += SHORT * MS // 2
        self.send([("rates.inspect", KEY)])

    def enter(self, token, id, demand, presence, ticket):
        return ("rates.enter", KEY, token, 5000, demand, presence, ticket, {"id": id})

    def caller(self):
        id, ticket = f"me{next(self.serials)}", False
        cost = self.pick(1, 1, 2, 3) * self.scale
        token, periods = id, self.pick([SHORT], [SHORT], [LONG], [SHORT, LONG], [LONG, SHORT])
        while True:
            demand = [[per, self.limits[per], cost] for per in periods]
            presence = self.pick(0, 5000, NEVER, NEVER, NEVER, NEVER)
            result = yield self.enter(token, id, demand, presence, ticket)
            if type(result) is not str:
                ticket = result[0] if result else ticket
                if self.random.random() < 0.05:  # it dies, or gives up
                    if presence == NEVER:
                        yield ("rates.give_back", KEY, token, demand, id, False)
                    return
                if self.random.random() < 0.3:
                    yield self.pick(1, 3)
                continue
            step = self.pick("run", "run", "start", "start", "refund", "keep", "unheard")
            if step in ("start", "unheard"):
                yield self.pick(1, 1, 8)
            if step == "start":
                yield ("rates.start", KEY, token, demand)
            elif step in ("refund", "keep"):
                yield ("rates.give_back", KEY, token, demand, id, step == "keep" and TURN)
                token = f"me{next(self.serials)}"
            if step not in ("keep", "unheard"):
                return

    def operator(self):
        yield self.pick(("rates.inspect", KEY), ("rates.pause", KEY, 3000, next(self.serials)))

    def send(self, batch):
        batch, look = [("line.sweep",), *batch], ("operator.list_line", KEY, 1000)
        for _ in range(2):
            replies = self.run([each for operation in batch for each in (operation, look)])
            for (name, *args), result, rows in zip(batch, replies[::2], replies[1::2], strict=True):
                before = self.line
                self.line = {row[7]: (int(row[0]), row[9]) for row in rows or ()}
                if name == "line.sweep":
                    self.seen["missed turn"] += any(
                        before[id][1] for id in before.keys() - self.line
                    )
                else:
                    getattr(self, name.replace("rates.", "after_"))(result, before, *args[1:])
                self.check_line(before)
        return replies[2::2]

    # The promises

    def entries(self, per, at):
        charges = self.charges.values()
        return [(t, costs[per]) for t, costs in charges if per in costs and t > at - per * MS]

    def fits(self, demand, at, others=()):
        for per, limit, cost in demand:
            kept = sum(each[2] for other in others for each in other if each[0] == per)
            if sum(each for _, each in self.entries(per, at)) + kept + cost > limit:
                return False
        return self.paused <= at

    def waiting(self):
        """The tickets and ids of the live waiters that have no turn, in order."""
        line = [(ticket, id) for id, (ticket, turn) in self.line.items() if not turn]
        return sorted(each for each in line if self.present[each[1]] > self.now // MS)

    def turns(self):
        kept = [demand for demand, until in self.kept.values() if until > self.now // MS]
        return kept + [self.demands[id] for id, (_, turn) in self.line.items() if turn]

    def charge(self, token, demand):
        self.charges[token] = self.now, {per: cost for per, _, cost in demand}

    def after_enter(self, result, before, token, ttl, demand, presence, ticket, job):
        id = job["id"]
        self.demands[id], self.present[id] = demand, self.now // MS + presence
        charged_at, _ = self.charges.pop(token, (-inf, None))
        if charged_at > self.now - min(per for per, _, _ in demand) * MS:
            promise(type(result) is str, "a repeat reports what the first run did")
            return self.charge(token, demand)  # the body cannot have started before it heard
        self.seen["late repeat"] += charged_at > -inf
        ticket, had_turn = before.get(id, (int(ticket or 0) or inf, False))
        had_turn = self.kept.pop(id, None) or had_turn
        if type(result) is str:
            promise(self.fits(demand, self.now), "no window is over its limit")
            passed = [each for each in self.waiting() if each[0] < ticket]
            promise(had_turn or not passed, "first come, first served")
            self.charge(token, demand)
            self.seen["long log"] += len(self.entries(demand[0][0], self.now)) > PAGE
        elif result and result[2] == 1 and not self.turns():
            back_at = (self.now // MS + result[6]) * MS
            promise(self.fits(demand, max(back_at, self.now)), "retry_after is not too early")
            self.seen["retry_after"] += 1

    def after_give_back(self, result, before, token, demand, id, keep):
        if self.charges.pop(token, None) and keep:
            self.kept[id] = demand, self.now // MS + keep
            self.seen["kept room"] += 1

    def after_start(self, result, before, token, demand):
        self.charge(token, demand)

    def after_pause(self, result, before, ms, receipt):
        self.paused = max(self.paused, (self.now // MS + ms) * MS)

    def after_inspect(self, result, before):
        used = {per: sum(each for _, each in self.entries(per, self.now)) for per in self.limits}
        shown = dict.fromkeys(self.limits, 0) | {per: used for per, _, used in result[2]}
        promise(shown == used, "what is used is what was charged")

    def check_line(self, before):
        waiting = self.waiting()
        for id, (ticket, turn) in self.line.items():
            if turn and not before.get(id, (0, False))[1]:
                promise(not waiting or waiting[0][0] > ticket, "first come, first served")
                promise(self.fits(self.demands[id], self.now), "a turn is given only with room")
        if waiting:  # a line comes due on a whole millisecond
            has_room = self.fits(self.demands[waiting[0][1]], self.now // MS * MS, self.turns())
            promise(not has_room, "nobody waits while there is room")


class Debounce(History):
    def __init__(self, *args):
        super().__init__(*args)
        self.sent, self.known, self.runs = set(), {}, []
        self.quiet, self.max_delay = [(300, 2000), (0, 0), (100, 500)][self.seed % 3]

    def play(self):
        """Bursts and lulls, or else a stream that is faster than a job's way to a worker."""
        is_steady, began = self.seed % 2, self.now
        for number in range(160):
            if is_steady or self.random.random() < (0.5 if number % 40 < 15 else 0.03):
                self.add(self.dispatch(fails=self.random.random() < 0.2))
            self.play_round()
            self.now += ROUND * MS
        if is_steady:
            times = [began, *(at for _, at in self.runs), self.now]
            longest = max(second - first for first, second in pairwise(times))
            # The rounds are for a dispatch's way there and back, and the lock's.
            promise(longest <= (self.max_delay + 25 * ROUND) * MS, "max_delay holds")
        for _ in range(200):
            if self.callers:
                self.play_round()
                self.now += ROUND * MS
        promise(not self.callers, "every dispatch ends")
        promise(self.runs and self.runs[-1][0] == max(self.sent), "the last dispatch runs")
        promise(not leftovers(self.server), f"nothing is left behind: {leftovers(self.server)}")

    def send(self, batch):
        batch = [("line.sweep",), *batch]
        self.run(batch)
        return self.run(batch)[1:]

    def confirm(self, number):
        yield self.pick(1, 1, 1, 6)
        yield ("debounce.confirm", KEY, f"d{number}", str(number))
        self.known.setdefault(number, self.now)

    def dispatch(self, fails):
        id = f"d{(number := next(self.serials))}"
        yield ("debounce.announce", KEY, id)
        yield self.pick(1, 1, 3)
        if not fails:
            self.sent.add(number)
            if self.random.random() < 0.9:  # or the sender dies
                self.add(self.confirm(number))
            while not (yield from self.pick_up(number, id)):
                pass
        yield ("debounce.forget", KEY, id)
        yield ("places.dismiss", KEY, id, "left")

    def pick_up(self, number, id):
        """Returns whether the dispatch has ended."""
        yield self.pick(1, 2, 3)
        token, job = f"me{next(self.serials)}", {"id": id, "job_id": id, "queue": "queue"}
        check = ("debounce.check", KEY, id, str(number), self.quiet, self.max_delay, False)
        verdict = yield (*check, False)
        self.known.setdefault(number, self.now)
        if verdict == 0:
            self.called.discard(id)
            while type((yield ("locks.enter", KEY, token, NEVER, 1, NEVER, False, job))) is not str:
                if (yield ("places.park", KEY, token, next(self.serials), id, "queue", False, 0)):
                    self.seen["parked"] += 1
                    while id not in self.called:
                        yield 1
                    return False
            if (verdict := (yield (*check, token))) == 0:
                self.start(number)
                yield self.pick(1, 2, 5)
            yield ("locks.release", KEY, token, next(self.serials), id, False)
        if type(verdict) is list:
            rival = int(verdict[0])
            promise(rival > number and rival in self.sent, "only a newer job that was sent wins")
            self.seen["superseded"] += 1
        elif verdict:
            yield ("places.dismiss", KEY, id, "delayed")
            yield -(-verdict // ROUND)
            return False
        return True

    def start(self, number):
        last, last_at = self.runs[-1] if self.runs else (0, YEAR_2100 * MS)
        promise(number > last, "none runs after a newer one")
        is_quiet = self.now >= self.known[number] + self.quiet * MS
        promise(
            is_quiet or self.now >= last_at + self.max_delay * MS, "none runs before it is quiet"
        )
        self.runs.append((number, self.now))
        self.seen["cut short"] += number < max(self.sent)


def load(server, source):
    source = replace_once(source, "redis.call('TIME')", "{ 0, ARGV[#ARGV] }")
    return server.client.script_load(source)


def play(server, model, source, seeds):
    """Returns how often each kind of thing happened."""
    sha, seen = load(server, source), Counter()
    for seed in range(1, seeds + 1):
        server.client.flushall()
        history = model(server, sha, seed, seen)
        try:
            history.play()
        except Broken as error:
            error.add_note("\n".join([f"Seed {seed} ended with:", *history.log[-20:]]))
            raise
    return seen


SEEDS = {Rates: 10, Debounce: 12}
RARE = {
    Rates: ("edge", "long log", "late repeat", "retry_after", "kept room", "missed turn"),
    Debounce: ("parked", "superseded", "cut short"),
}


@pytest.mark.parametrize("model", SEEDS)
def test_the_script_keeps_its_promises(server, model):
    seen = play(server, model, script.source().decode(), SEEDS[model])
    assert all(seen[each] > 3 for each in RARE[model]), seen


@pytest.fixture
def rates(server):
    return Rates(server, load(server, script.source().decode()), 1, Counter())


def is_granted(rates, token, demand):
    return type(rates.run([rates.enter(token, token, demand, 0, False)])[0]) is str


ONE = [[SHORT, 1, 1]]


def test_the_window_of_a_repeated_charge_starts_with_the_repeat(rates):
    assert is_granted(rates, "unheard", ONE)
    rates.now += SHORT * MS - 1
    assert is_granted(rates, "unheard", ONE)
    rates.now += 1
    assert not is_granted(rates, "next", ONE)


def test_a_repeat_does_not_get_room_that_has_gone_to_another(rates):
    both = [[LONG, 9, 1], *ONE]
    assert is_granted(rates, "unheard", both)
    rates.now += SHORT * MS
    assert is_granted(rates, "next", both)
    assert not is_granted(rates, "unheard", both)
    assert [LONG, 9, 1] in rates.run([("rates.inspect", KEY)])[0][2]


def test_a_body_that_starts_after_its_charge_has_left_the_window_still_counts(rates):
    assert is_granted(rates, "slow", ONE)
    rates.now += 2 * SHORT * MS
    rates.run([("rates.inspect", KEY), ("rates.start", KEY, "slow", ONE)])
    assert not is_granted(rates, "next", ONE)


def test_a_log_that_is_too_long_for_one_batch_is_cleared_by_the_next(rates):
    size = 15 * PAGE
    rates.run([rates.enter(f"me{n}", "", [[SHORT, size + 1, 1]], 0, False) for n in range(size)])
    rates.now += SHORT * MS // 2
    assert is_granted(rates, "recent", [[SHORT, size + 1, 1]])
    rates.now += SHORT * MS // 2
    large = rates.enter("large", "large", [[SHORT, size + 1, size]], 0, False)
    assert rates.run([large]) == [False]  # ask again
    assert type(rates.run([large])[0]) is str


def test_max_delay_holds_when_the_dispatch_that_was_due_ends_without_a_run(server):
    history = Debounce(server, load(server, script.source().decode()), 1, Counter())

    def check(id):
        return history.run([("debounce.check", KEY, id, id, 0, 0, True, False)])[0]

    history.run([("debounce.announce", KEY, "slow")])  # so that the key is not forgotten
    assert check("expires") == 0
    history.run([("debounce.forget", KEY, "expires")])
    assert [check("due"), check("newer"), check("due")] == [0, 0, 0]


SABOTAGE = {
    "limit": (Rates, "local enough = limit - cost -", "local enough = limit - 1 -"),
    "early edge": (Rates, "text(NOW_US - per * 1000)", "text(NOW_US - per * 1000 + 1)"),
    "late edge": (Rates, "text(NOW_US - per * 1000)", "text(NOW_US - per * 1000 - 1)"),
    "pages": (Rates, "pages = #old < PAGE and math.huge or pages + 1", "pages = math.huge"),
    "order": (Rates, "not lock.line and rates.has_room", "rates.has_room"),
    "pause": (Rates, "if (lock.rate.paused or 0) > NOW or", "if"),
    "alarm": (Rates, "lock.rate_due = ready > NOW and ready or nil", ""),
    "retry_after": (Rates, "math.ceil(charged / 1000)", "math.floor(charged / 1000)"),
    "failed send": (
        Debounce,
        "save(name, state, id, next_number())",
        "number = next_number() count_as_sent(state, number, '0') save(name, state, id, number)",
    ),
    "max_delay": (Debounce, "state.cut = state.cut or state.latest", ""),
    "cut": (Debounce, "number ~= state.cut and ", ""),
    "long line": (Debounce, "if lock and lock.line then", "if false then"),
    "older": (Debounce, "math.max(state.arrived, state.cut or state.latest)", "0"),
    "quiet": (Debounce, "state.last + quiet", "state.last"),
    "leftovers": (Debounce, "redis.call('HLEN', name) == 1", "false"),
}


@pytest.mark.parametrize("server", ["real"], indirect=True)  # one is enough, and it is the faster
@pytest.mark.parametrize("part", SABOTAGE)
def test_a_sabotaged_script_is_caught(server, part):
    model, old, new = SABOTAGE[part]
    with pytest.raises(Broken, match=r"^(?!trouble)"):  # a mere crash would prove little
        play(server, model, replace_once(script.source().decode(), old, new), SEEDS[model])
