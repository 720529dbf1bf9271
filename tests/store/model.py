"""What the store promises, as checks on a history. It knows nothing of Redis or of the Lua.

A model is told what each caller asked for and was answered, and is then shown the key as an
operator sees it. It does not predict who goes next: it objects if a promise was broken.
"""

from dataclasses import dataclass
from math import inf

TURN, ORDER_TIMEOUT = 2000, 3000


class Broken(AssertionError):
    pass


def promise(kept, name):
    if not kept:
        raise Broken(name)


@dataclass
class Holder:
    id: str
    fence: int
    deadline: int
    limit: int


@dataclass
class Waiter:
    id: str
    name: str | None
    queue: str | None  # None for a coroutine
    ordered: bool
    limit: int = 1
    lowest_limit: int = 1  # that its job has had since it was last present
    ticket: float = inf
    lost_its_place: bool = False  # for a while: it was dropped, or its queue was passed
    token: str | None = None
    present_until: int = 0
    sending_until: int | None = None
    has_message: bool = False
    called_at: int | None = None

    @property
    def keeps_place(self):
        return self.ordered or self.has_message or not self.token


class LockModel:
    def __init__(self, clock):
        self.clock = clock
        self.holders, self.line = {}, {}  # by token, and by id
        self.last_fence = 0
        self.limits = {}  # job name -> the limit that it last came with
        self.turn_was_missed = False
        self.kept = {}  # id -> the lease that it turned into a turn
        self.arrivals = []  # (ordered waiter, when it reached a worker)
        self.uptimes = []  # (from, to) for which a worker has said that it was up
        self.granted = []  # (token, fence) that somebody has yet to be told of

    # What callers did

    def reserve(self, waiter, grace):
        waiter.sending_until, waiter.present_until = self.clock() + grace, self.clock()
        self.line.setdefault(waiter.id, waiter)

    def confirm(self, id):
        if id in self.line:
            self.line[id].sending_until = None

    def arrive(self, waiter, token, limit, presence):
        if token in self.holders:
            return
        waiter = self.line.setdefault(waiter.id, waiter)
        waiter.token, waiter.present_until = token, self.clock() + max(presence, 1)
        waiter.limit = waiter.lowest_limit = self.limits[waiter.name] = limit
        waiter.sending_until = None
        if waiter.ordered:
            self.arrivals.append((waiter, self.clock()))
        if self.kept.pop(waiter.id, None):
            waiter.called_at = self.clock()
        for other in self.line.values():
            if other.name == waiter.name:
                other.lowest_limit = min(other.lowest_limit, limit)

    def park(self, id, token, has_message):
        """Returns whether the token was still waiting."""
        waiter = self.line.get(id)
        if not waiter or waiter.token != token:
            return False
        waiter.token, waiter.has_message = None, has_message
        waiter.present_until = min(waiter.present_until, self.clock())
        return True

    def renew(self, token, ttl, exactly):
        if holder := self.holders.get(token):
            holder.deadline = max(self.clock() + ttl, 0 if exactly else holder.deadline)
        return bool(holder)

    def release(self, id, token, keep_place=False):
        if keep_place and id in self.line:
            waiter = self.line[id]
            waiter.token, waiter.present_until = None, min(waiter.present_until, self.clock())
        else:
            self.line.pop(id, None)
        return bool(self.holders.pop(token, None))

    def force(self, token):
        return token in self.holders and self.release(self.holders[token].id, token)

    def keep_room(self, token, length):
        if holder := self.holders.pop(token, None):
            holder.deadline = self.clock() + length
            self.kept[holder.id] = holder

    def tend(self, up_for):
        self.uptimes.append((self.clock() - up_for, self.clock()))

    def is_waiting(self, id):
        return any(each.id == id for each in self._waiting())

    # What became of it

    def observe(self, holders, rows, asker=None):
        """`holders` is token -> (fence, time left), and `rows` is id -> (ticket, state)."""
        now = self.clock()
        self.holders = {token: each for token, each in self.holders.items() if each.deadline > now}
        promise(self.holders.keys() <= holders.keys(), "a holder keeps its lock")
        promise(rows.keys() <= self.line.keys(), "whoever left is out of the line")
        newcomers = sorted(holders.keys() - self.holders.keys(), key=holders.get)
        for waiter in self._waiting():
            if waiter.called_at is not None and now >= waiter.called_at + TURN:
                self.turn_was_missed = True
            if waiter.id in rows:
                ticket, state = rows[waiter.id]
                promise(waiter.ticket in (inf, ticket), "a waiter keeps its ticket")
                waiter.ticket = ticket
                if state == "called" and waiter.called_at is None:
                    waiter.called_at = now
            elif waiter.token not in newcomers:
                promise(self._may_be_dropped(waiter), "a waiter keeps its place")
                del self.line[waiter.id]
        for waiter in self._waiting():
            if not waiter.ordered and self._is_behind_a_missed_call(waiter):
                waiter.lost_its_place = True
        for token in newcomers:
            self._grant(token, holders[token][0], asker)
        for waiter in self.line.values():
            if rows.get(waiter.id, (0, ""))[1] != "called":
                waiter.called_at = None
        if asker and asker[0] in self.holders:
            self.holders[asker[0]].deadline = now + asker[1]
        leases = {token: (each.fence, each.deadline - now) for token, each in self.holders.items()}
        promise(leases == holders, "a lease has the fence and the length that it was given")
        if all(each.called_at is None for each in self.line.values()):
            self.turn_was_missed = False

    def check_that_nobody_waits_for_nothing(self):
        """Holds once the lines that are due have been swept."""
        limits = [each.limit for each in self._taking_room()]
        taken = len(limits)
        waiting = [each for each in self._waiting() if self._counts(each)]
        for waiter in waiting:
            if self._is_awaited(waiter):
                taken += 1
                limits.append(waiter.lowest_limit)
        for waiter in waiting:
            if self._is_awaited(waiter):
                continue
            limits.append(waiter.limit if self._is_present(waiter) else self.limits[waiter.name])
            if not self._is_behind_a_missed_call(waiter):
                promise(taken >= min(limits), "nobody is left uncalled while there is room")
                return

    def _grant(self, token, fence, asker):
        waiter = next((each for each in self.line.values() if each.token == token), None)
        promise(waiter and self._is_present(waiter), "only a present waiter is granted")
        limit = min([waiter.limit, *(each.limit for each in self.holders.values())])
        promise(len(self.holders) < limit, "the strictest limit holds")
        promise(fence > self.last_fence, "fences rise")
        ahead = [e for e in self._waiting() if e.ticket < waiter.ticket and self._counts(e)]
        if waiter.ordered:
            # Its turn may have begun while they were out of the line.
            ahead = [each for each in ahead if not each.lost_its_place]
            promise(not any(each.ordered for each in ahead), "ordered jobs start in order")
        elif self._ordered_jobs_may_be_passed():
            ahead = [each for each in ahead if not each.ordered]
        if waiter.called_at is None:  # or else room was kept for it, whoever has come back since
            promise(len(self._taking_room()) < limit, "room is kept for a caller that asked")
            promise(all(self._may_be_passed(e) for e in ahead), "first come, first served")
            kept = 0 if self.turn_was_missed else len(ahead)
            promise(len(self.holders) + kept < limit, "room is kept for a job that was called")

        self.last_fence = fence
        self.holders[token] = Holder(waiter.id, fence, waiter.present_until, waiter.limit)
        if not asker or token != asker[0]:
            self.granted.append((token, fence))
        if waiter.ordered:
            waiter.token, waiter.present_until = None, self.clock()
        else:
            del self.line[waiter.id]

    def _waiting(self):
        running = {each.id for each in self.holders.values()}
        waiting = [each for each in self.line.values() if each.id not in running]
        return sorted(waiting, key=lambda each: each.ticket)

    def _taking_room(self):
        kept = [each for each in self.kept.values() if each.deadline > self.clock()]
        return [*self.holders.values(), *kept]

    def _is_present(self, waiter):
        return bool(waiter.token) and waiter.present_until > self.clock()

    def _counts(self, waiter):
        return self._is_present(waiter) or waiter.keeps_place

    def _is_awaited(self, waiter):
        return not self._is_present(waiter) and (waiter.ordered or waiter.called_at is not None)

    def _is_behind_a_missed_call(self, waiter):
        """The workers of its queue may have stopped, so the queue is passed as a whole."""
        return self.turn_was_missed and any(
            each.called_at is not None and each.queue == waiter.queue and not each.ordered
            for each in self.line.values()
        )

    def _may_be_passed(self, waiter):
        if waiter.ordered:
            return False
        return self._is_awaited(waiter) or self._is_behind_a_missed_call(waiter)

    def _ordered_jobs_may_be_passed(self):
        """The first has been absent for a turn, and the others have to wait for it."""
        first = next((each for each in self._waiting() if each.ordered), None)
        return first is not None and self.clock() >= first.present_until + TURN

    def _may_be_dropped(self, waiter):
        if not waiter.ordered:
            return not self._counts(waiter)
        if waiter.sending_until:
            return self.clock() >= waiter.sending_until
        later = [at for each, at in self.arrivals if each.ticket > waiter.ticket]
        since = max(min(later, default=inf), waiter.present_until)
        return self._uptime_since(since) >= ORDER_TIMEOUT

    def _uptime_since(self, since):
        total = 0
        for start, end in sorted(self.uptimes):
            total += max(end - max(start, since), 0)
            since = max(since, end)
        return total


class ClaimModel:
    def __init__(self, clock):
        self.clock = clock
        self._id, self._owner, self._deadline = None, None, 0

    @property
    def holder(self):
        return (self._id, self._owner) if self._deadline > self.clock() else None

    def claim(self, id, owner, ttl, replaces):
        """Returns the rival and its owner, if there is one."""
        if self.holder and self._id not in (id, replaces):
            return self.holder
        self._id, self._owner, self._deadline = id, owner, self.clock() + ttl
        return None

    def pass_on(self, id, expected, owner, ttl):
        if self.holder and self._id == id and expected in (False, self._owner):
            self._owner, self._deadline = owner, self.clock() + ttl
