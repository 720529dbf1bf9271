"""What a seed stands for: an application, the calls made to it, and its troubles.

Each seed first picks which features it may use at all. That gives rare combinations their turn,
where drawing from everything each time would make every run much the same.
"""

from dataclasses import dataclass, replace
from math import ceil
from random import Random
from typing import NamedTuple

from ..promises.declarations import Application, Call, Kind, Rule

FRAMEWORKS = ("arq", "taskiq")
START = 2.0  # the workers are up by then

LOCK_KEYS = [("acct:{a}",)] * 3 + [("cap",), ("item:{b}",), ("acct:{a}", "acct:{b}")]
RATE_KEYS = [("api",), ("chat:{a}",)]
WINDOWS = (0.05, 0.2, 0.3, 0.8, 1, 3, 60, 3600, 86_400)
OPERATIONS = ("locks.enter", "locks.release", "locks.renew", "rates.enter", "places.park")
OPERATIONS += ("places.reserve", "claims.claim", "claims.pass_claim")
OPERATIONS += ("debounce.announce", "debounce.check", "messages.finish", "messages.store")
TROUBLES = ("slow", "slow", "lost reply", "lost reply", "lost notices", "cut", "silence", "freeze")
TROUBLES += ("kill", "kill", "kill", "deploy", "failover")
TROUBLES += ("broker cut", "restart", "deploy", "outage", "empty restart", "failover", "clock step")


class Arrival(NamedTuple):
    at: float
    client: str
    call: Call


class Trouble(NamedTuple):
    at: float
    kind: str  # a method of `troubles.Troubles`
    target: str | None  # None: everybody
    seconds: float
    amount: float = 0  # a delay, a replica's lag, or the version to deploy
    operation: str = ""  # it strikes just after the server has run this for the target
    passes: int = 0  # but lets it pass this often first


@dataclass(frozen=True)
class Plan:
    seed: int
    framework: str
    application: Application
    arrivals: tuple[Arrival, ...]
    troubles: tuple[Trouble, ...]
    workers: tuple[str, ...]
    clients: tuple[str, ...]
    slots: int
    latency: float  # the longest, one way
    poll_delay: float  # ARQ's
    ack_wait: float | None  # of Taskiq's broker
    park: bool
    mirrored: bool = False  # see `Program`


def framework_of(seed):
    return FRAMEWORKS[seed % len(FRAMEWORKS)]


def draw(seed):
    return _Generator(seed).plan()


class _Generator(Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.number, self.framework = seed, framework_of(seed)
        self.calls = self.pick(3, 10, 25, 25, 50, 50, 50, 100, 100, 150)
        self.span = self.pick(0.05, 1, 3, 3, 8, 8, 15)
        self.body = min(self.pick(0.002, 0.06, 0.06, 0.3, 1, 3), 25 / self.calls)
        self.records = self.pick(1, 2, 3, 3, 6, 8)
        self.ttl = self.pick(1, 1, 2, 2, 5, 30)
        self.ack_wait = self.pick(None, None, 10, 30) if self.framework == "taskiq" else None
        self.boldness = self.pick(1, 1, 1.5, 2.5)  # how freely it uses its features
        self.windows = {keys: self.pick(*WINDOWS) for keys in RATE_KEYS}
        self.whats = self.some("lock", "lock", "rate", "rate", "unique", "debounce") or ["lock"]
        self.features = self.some(
            *("ordered", "max_wait", "skip", "backoff", "ttl", "max_hold", "limits", "cost"),
            "many keys",
            *("blocks", "direct", "wrapped", "delay", "cancel", "retry", "retry after", "fail"),
        )

    def pick(self, *choices):
        return self.choice(choices)

    def some(self, *choices):
        share = self.pick(0.3, 0.5, 0.7)
        return [each for each in choices if self.random() < share]

    def now_and_then(self, feature, chance=0.35):
        return feature in self.features and self.random() < chance * self.boldness

    def around(self, seconds):
        return round(seconds * self.pick(0.2, 0.5, 1, 1, 1.5, 2) * self.uniform(0.9, 1.1), 4)

    def plan(self):
        kinds = [self.job(f"job{n}") for n in range(self.pick(1, 1, 2, 3))]
        kinds += [self.block(f"block{n}") for n in range(3) if self.now_and_then("blocks", 0.7)]
        if self.now_and_then("many keys", 0.3):
            kinds += self.many_keys()
        versions = [{kind.name: kind for kind in kinds}]
        workers = tuple(f"worker{n}" for n in range(self.pick(1, 1, 2, 2, 3)))
        clients = tuple(f"client{n}" for n in range(self.pick(1, 2, 2)))
        arrivals = sorted(self.arrival(kinds, clients) for _ in range(self.calls))
        arrivals = [e._replace(call=e.call._replace(id=f"c{n}")) for n, e in enumerate(arrivals)]
        troubles = sorted(self.troubles(versions, workers, clients), key=lambda each: each.at)
        application = Application(self.ttl, tuple(versions))
        # JetStream would send a copy of a task that waits in its slot each `ack_wait`, for days.
        must_park = any(e.order_timeout or (self.ack_wait and e.per > 5) for e in application.rules)
        park = must_park or self.random() < 0.9
        return Plan(
            *(self.number, self.framework, application, tuple(arrivals), tuple(troubles)),
            *(workers, clients),
            slots=self.pick(2, 5, 10, 10, 30) if park else 200,
            latency=self.pick(0.0002, 0.0002, 0.001, 0.003),
            poll_delay=self.pick(0.1, 0.5, 0.5),
            ack_wait=self.ack_wait,
            park=park,
        )

    # The application

    def job(self, name):
        rules = []
        for label in range(self.pick(1, 1, 2, 2, 2, 3, 4)):
            rule = replace(getattr(self, self.pick(*self.whats))(), label=label)
            is_single = rule.what in ("unique", "debounce")
            if is_single and any(each.what in ("unique", "debounce") for each in rules):
                continue
            if not (rule.order_timeout and any(each.order_timeout for each in rules)):
                rules.append(rule)
        wrapped = self.now_and_then("wrapped", 0.6)
        return Kind(name, tuple(rules), tries=self.pick(3, 10, 10), wrapped=wrapped)

    def block(self, name):
        wait = self.pick(None, None, 0, 0.3, 2, 10)
        if "rate" in self.whats and self.random() < 0.5:
            rule, form = self.rate(), "block"
        elif self.random() < 0.15:
            rule, form = Rule("lock", ("acct:{a}",), ttl=self.pick(1, 3)), "lease"
        else:
            rule, form = replace(self.lock(), order_timeout=None), "block"
        return Kind(name, (replace(rule, shared=True, on_busy="defer", max_wait=wait),), form)

    def many_keys(self):
        """A block that takes every record, and one that takes any one of them."""
        self.records = self.pick(3, 6, 12)
        terms = {"shared": True, "ttl": self.pick(None, 0.3, 1)}
        every = Rule("lock", tuple(f"acct:{n}" for n in range(self.records)), **terms)
        every = replace(every, max_wait=self.pick(None, None, 0, 2))
        one = Rule("lock", ("acct:{a}",), **terms)
        return [Kind("every", (every,), "block"), *[Kind("one", (one,), "block")] * 4]

    def when_busy(self, may_skip=True):
        return {
            "shared": self.random() < 0.7,
            "on_busy": "skip" if may_skip and self.now_and_then("skip", 0.2) else "defer",
            "backoff": self.pick(0.5, 5, 60) if self.now_and_then("backoff") else None,
            "max_wait": self.pick(0, 0.5, 0.5, 3, 20) if self.now_and_then("max_wait") else None,
        }

    def lock(self):
        keys = self.pick(*LOCK_KEYS)
        terms = {
            "ttl": self.pick(0.3, 1, 4) if self.now_and_then("ttl", 0.5) else None,
            "max_hold": self.pick(0.2, 1, 5) if self.now_and_then("max_hold", 0.2) else None,
        }
        if len(keys) == 1 and self.now_and_then("ordered", 0.6):
            timeout = self.pick(1, 1, 5, 30)
            return Rule("lock", keys, order_timeout=timeout, **terms, **self.when_busy(False))
        limit = self.pick(2, 3, 5) if keys == ("cap",) else self.pick(1, 1, 1, 1, 2)
        varies = self.now_and_then("limits")
        return Rule("lock", keys, limit=limit, limit_varies=varies, **terms, **self.when_busy())

    def rate(self):
        keys, has_cost = self.pick(*RATE_KEYS), self.now_and_then("cost", 0.5)
        per = self.windows[keys] if self.random() < 0.85 else self.pick(*WINDOWS)
        # High enough for the calls to drain within a few long windows, or half a minute.
        least = ceil(self.calls * (1 + has_cost) / max(25 / per, 4))
        limit = max(least, 3 * ("cost" in self.features), self.pick(1, 1, 2, 5, 20))
        terms = {"limit_varies": self.now_and_then("limits"), "has_cost": has_cost}
        return Rule("rate", keys, limit=limit, per=per, **terms, **self.when_busy())

    def unique(self):
        return Rule(
            *("unique", self.pick(("one:{a}",), ("one:{a}:{b}",))),
            shared=self.random() < 0.3,
            until=self.pick("finished", "finished", "finished", "started", "expired", "tick"),
            unique_for=self.pick(1, 5, 3600, 3600),
            on_duplicate=self.pick("skip", "raise", "existing"),
        )

    def debounce(self):
        quiet = self.pick(0, 0, 0.2, 1.5, 1.5, 60)
        terms = self.when_busy(False) | {"shared": False}
        delays = {"quiet": quiet, "max_delay": quiet * self.pick(1, 2, 10)}
        return Rule("debounce", self.pick(("doc:{a}",), ("doc",)), **delays, **terms)

    # Its calls

    def arrival(self, kinds, clients):
        kind, at = self.pick(*kinds), START + self.uniform(0, self.span)
        if self.random() < 0.02:
            at += self.pick(*self.windows.values())
        is_sent = kind.form == "job" and not self.now_and_then("direct", 0.2)
        a = self.pick(0, self.randrange(self.records), self.randrange(self.records))
        call = Call(
            "", kind.name, "sent" if is_sent else "in place", a, self.randrange(self.records)
        )
        call = call._replace(cost=self.pick(1, 1, 2, 3), seconds=self.around(self.body))
        mishaps = [each for each in ("retry after", "fail") if each in self.features]
        mishaps += ["retry"] * (is_sent and "retry" in self.features) + ["flaky"] * kind.wrapped
        if mishaps and self.random() < 0.1 * self.boldness:
            call = call._replace(mishap=self.pick(*mishaps), mishaps=self.pick(1, 1, 3))
            call = call._replace(pause=self.pick(0, 0.5, 3, 3, 60) * (call.mishap == "retry after"))
        if kind.wrapped and self.random() < 0.1:
            call = call._replace(stall=self.around(1.5))
        if is_sent and not self.ack_wait and self.now_and_then("delay", 0.1):  # JetStream cannot
            call = call._replace(delay=self.pick(1, 3))
        if not is_sent and self.now_and_then("cancel", 0.2):
            call = call._replace(cancel_after=self.pick(0, 0.0003, 0.002, self.around(self.body)))
        return Arrival(round(at, 4), self.pick(*clients), call)

    # Its troubles

    def troubles(self, versions, workers, clients):
        allowed = self.some(*TROUBLES) or TROUBLES
        for _ in range(self.pick(0, 0, 1, 2, 2, 3, 4, 6)):
            kind, target = self.pick(*allowed), self.pick(*workers, *clients)
            at = round(START + self.uniform(0, self.span + min(self.calls * self.body, 5)), 4)
            seconds = self.around(self.pick(0.3, 1, min(self.ttl, 5)))
            trouble = Trouble(at, kind, target, seconds)
            if kind == "slow":
                delay = self.pick(0.02, 0.08, 0.18, 0.18, 0.6)
                yield trouble._replace(
                    at=self.pick(at, START), seconds=self.around(8), amount=delay
                )
            elif kind == "lost reply" or (kind in ("kill", "freeze") and self.random() < 0.6):
                for _ in range(self.pick(1, 1, 3, 6)):
                    operation = self.operation(versions[0], target in clients)
                    moment = {"at": self.pick(at, START), "passes": self.pick(0, 0, 1, 3, 6)}
                    yield trouble._replace(operation=operation, **moment)
            elif kind == "broker cut" and self.framework == "taskiq":
                yield trouble._replace(target=self.pick(target, None))
            elif kind == "restart":
                yield trouble._replace(target=self.pick(*workers))
            elif kind == "deploy" and len(versions) == 1:
                versions.append(self.changed(versions[0]))
                yield trouble._replace(target=None, amount=1)
            elif kind in ("outage", "empty restart", "failover", "clock step"):
                amount = self.pick(5, 3600) if kind == "clock step" else self.pick(0.05, 0.5, 1.5)
                yield trouble._replace(target=None, amount=amount)
            elif kind not in ("broker cut", "deploy"):
                yield trouble

    def operation(self, kinds, is_client):
        """One that this application is likely to send."""
        parts = {"lock": "locks places", "rate": "rates places", "unique": "claims locks"}
        whats = {rule.what for kind in kinds.values() for rule in kind.rules}
        parts = " ".join(parts.get(what, "debounce locks") for what in whats) + " messages"
        likely = [each for each in OPERATIONS if each.partition(".")[0] in parts]
        is_wide = any(rule.keys[1:] for kind in kinds.values() for rule in kind.rules)
        likely += ["places.keep_room"] * 3 * is_wide
        senders = ("places.reserve", "claims.claim", "debounce.announce", "places.keep_room")
        return self.pick(*[e for e in likely if not is_client or e in senders or "enter" in e])

    def changed(self, kinds):
        kind = self.pick(*(each for each in kinds.values() if each.form == "job"))
        rule = self.pick(*kind.rules, *(each for each in kind.rules if each.per))
        changes = [None, replace(rule, keys=tuple(f"new{key}" for key in rule.keys))]
        if rule.what in ("lock", "rate") and not rule.order_timeout:
            lower = max(rule.limit // 2, 3 if rule.per and "cost" in self.features else 1)
            changes += [
                replace(rule, limit=n) for n in (min(rule.limit * 25, 500), rule.limit + 1, lower)
            ]
        if rule.what == "rate":
            changes.append(replace(rule, per=max(rule.per / 60, 0.05)))
        change = self.pick(*changes)
        rules = tuple(filter(None, (change if each is rule else each for each in kind.rules)))
        return kinds | {kind.name: replace(kind, rules=rules)}
