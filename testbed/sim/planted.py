"""Faults to plant in the library, one at a time, to show that the simulator finds them."""

import inspect
from contextlib import contextmanager
from pkgutil import resolve_name
from textwrap import dedent
from typing import NamedTuple
from unittest import mock

from aiolocks.store import script

LUA = ""


class Fault(NamedTuple):
    where: str  # a method, or LUA
    old: str
    new: str
    breaks: str  # a promise
    seed: int  # that shows it


FAULTS = {
    "a lock admits one too many": Fault(
        LUA,
        "local taken = #holders + #turns",
        "local taken = math.max(#holders + #turns - 1, 0)",
        breaks="one holder",
        seed=0,
    ),
    "a window is a tenth too short": Fault(
        LUA,
        "text(NOW_US - per * 1000)",
        "text(NOW_US - per * 900)",
        breaks="a rate is exact",
        seed=33,
    ),
    "the last in line goes first": Fault(
        LUA, "lock, lane), 0, 0)[1]", "lock, lane), -1, -1)[1]", breaks="nobody starves", seed=10
    ),
    "a line sets no alarm for its rate": Fault(
        LUA, "lock.rate_due = ready > NOW and ready or nil", "", breaks="no idle room", seed=115
    ),
    "a repeated enter is not known as one": Fault(
        LUA,
        "local holder, busy = find_holder(lock, token), nil",
        "local holder, busy",
        breaks="only a busy key refuses",
        seed=100,
    ),
    "debounce does not wait for quiet": Fault(
        LUA, "state.last + quiet", "state.last", breaks="debounce waits for quiet", seed=3
    ),
    "a claim keeps out only its own sender's": Fault(
        LUA,
        "if holder and holder.token ~= job.id",
        "if holder and holder.process == '' and holder.token ~= job.id",
        breaks="one job for a key",
        seed=23,
    ),
    "nothing is ever released": Fault(
        "aiolocks.leases.request:Request.leave",
        "self.key, token,",
        "self.key, token[:-1],",
        breaks="no idle room",
        seed=0,
    ),
    "a lost lease does not stop its block": Fault(
        "aiolocks.leases.hold:Hold.lose",
        "self.on_loss is not None",
        "False",
        breaks="a holder is stopped",
        seed=20,
    ),
    "a batch with no reply is not sent again": Fault(
        "aiolocks.store.pipe:Pipe._disconnect",
        "self.queued[:0] = self._in_flight.pop()",
        "self._in_flight.pop()",
        breaks="nothing is lost",
        seed=4,
    ),
    "a renewal is not counted": Fault(
        "aiolocks.leases.hold:Hold.renew",
        "outcome is True",
        "outcome is True and exactly",
        breaks="a live holder keeps its lock",
        seed=3,
    ),
    "a blocked caller keeps its other keys": Fault(
        "aiolocks.leases.acquire:Acquisition._give_back",
        "hold.let_go(back_in) for hold in self._holds.values()",
        "",
        breaks="no idle room",
        seed=0,
    ),
    "an ordered retry gives up its place": Fault(
        "aiolocks.jobs.run:Run._let_go",
        "answer := hold.let_go(back_in)",
        "answer := hold.let_go()",
        breaks="order holds",
        seed=56,
    ),
    "a waiter that gives up stays in line": Fault(
        "aiolocks.leases.acquire:Acquisition.leave",
        "answers += self.waiter.leave(back_in)",
        "self.waiter.forget()",
        breaks="nothing piles up",
        seed=15,
    ),
    "max_hold ends early": Fault(
        "aiolocks.leases.renewal:Renewal.__init__",
        "hold.since + max_hold",
        "hold.since + max_hold / 2",
        breaks="a live holder keeps its lock",
        seed=9,
    ),
    "a block with several keys does not wait": Fault(
        "aiolocks.leases.acquire:Acquisition.win",
        "if request.joins_line else 0",
        "if request.joins_line and len(self._requests) == 1 else 0",
        breaks="only a busy key refuses",
        seed=5,
    ),
    "a direct call pauses nothing": Fault(
        "aiolocks.jobs.direct:DirectCall._pause",
        "self._requests, error.seconds",
        "self._requests, 0",
        breaks="a pause holds",
        seed=33,
    ),
}


@contextmanager
def planted(name):
    where, old, new, _, _ = FAULTS[name]
    if where == LUA:
        source = _replace_once(script.source().decode(), old, new).encode()
        patch = mock.patch.object(script, "source", lambda: source)
    else:
        owner, _, method = where.rpartition(".")
        function, names = resolve_name(where), {}
        exec(
            _replace_once(dedent(inspect.getsource(function)), old, new),
            function.__globals__,
            names,
        )
        patch = mock.patch.object(resolve_name(owner), method, names[method])
    try:
        with patch:
            script.digest.cache_clear()
            yield
    finally:
        script.digest.cache_clear()


def _replace_once(text, old, new):
    assert text.count(old) == 1, f"the source no longer has exactly one {old!r}"
    return text.replace(old, new)
