"""The one object that users hold."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Self, get_args, overload

from redis.asyncio import Redis, RedisCluster

from . import options
from .events import Acquired, Deferred, Event, EventName, Lost, Overtaken, Released, Skipped
from .jobs import holding
from .jobs.backoff import Backoff
from .jobs.decorators import decorator
from .jobs.keys import KeySpec, KeysSpec, NumberSpec
from .jobs.rule import OnBusy, WhenBusy
from .jobs.rules.debounce import Debounce
from .jobs.rules.overlap import Overlap
from .jobs.rules.rate import Rate
from .jobs.rules.unique import OnDuplicate, Unique, Until
from .leases import operator, queues
from .leases.blocks import Lock, Locking, RateLimit
from .leases.lease import Lease, acquire
from .leases.rates import RateRequest, Window, amount, rate_name
from .leases.request import Request
from .leases.scope import running_task
from .leases.space import LockSpace
from .options import Duration
from .snapshot import Backlog, Snapshot
from .store.layout import Layout
from .store.servers import Servers, ServerSettings
from .store.store import result

_DEFAULT_BACKOFF = Backoff()


class Locks:
    """Locks on one Redis, under one namespace. Build it once, at import time.

    `redis` is a URL, ARQ's `RedisSettings`, or a `redis.asyncio` client, of which only the settings
    are used. `ttl` is how long a dead holder keeps a lock. Durations are seconds or timedeltas.
    """

    def __init__(
        self,
        redis: str | Redis | RedisCluster | ServerSettings,
        *,
        namespace: str = "aiolocks",
        ttl: Duration = 30,
    ) -> None:
        self._space = LockSpace(Servers(redis), Layout(namespace), options.seconds("ttl", ttl))

    def __repr__(self) -> str:
        return f"<Locks {self._space.layout.namespace!r} at {self._space.servers.address}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Deliver what is queued and close this event loop's connections. Later use reconnects."""
        await self._space.aclose()

    def lock(
        self,
        key: str,
        *,
        wait: Duration | None = None,
        limit: int = 1,
        ttl: Duration | None = None,
        max_hold: Duration | None = None,
    ) -> Lock:
        """Hold `key` for an `async with` block, which is cancelled if the lock is lost.

        Sync code uses `with`, and hears of a loss from `lease.lost` and at the exit.

        It waits in line for at most `wait` (None: without end), and then raises LockBusy. `limit`
        admits that many holders. After `max_hold` the block is cancelled and LockLost is raised.
        """
        wait = wait if wait is None else options.seconds("wait", wait, zero_ok=True)
        return Lock(self._space, (self._request(key, wait, limit, ttl, max_hold),), wait)

    def lock_all(
        self,
        keys: Iterable[str],
        *,
        wait: Duration | None = None,
        limit: int = 1,
        ttl: Duration | None = None,
        max_hold: Duration | None = None,
    ) -> Locking:
        """Hold all of these keys for a block, or none. It yields a mapping from key to lease.

        They cannot deadlock in any order. The options are those of `lock`, with one `wait` for all.
        """
        wait = options.optional_seconds("wait", wait, zero_ok=True)
        terms = (wait, limit, ttl, max_hold)
        requests = [self._request(key, *terms) for key in options.keys("keys", keys)]
        return Locking(self._space, requests, wait)

    def rate_limit(
        self, key: str, *, limit: int, per: Duration, cost: int = 1, wait: Duration | None = None
    ) -> RateLimit:
        """Start a block once its `cost` fits: at most `limit` in any window of `per` seconds.

        It waits in line for at most `wait`, and then raises LockBusy with a `retry_after`.
        """
        wait = wait if wait is None else options.seconds("wait", wait, zero_ok=True)
        window = Window.of(
            options.seconds("per", per), amount("limit", limit), amount("cost", cost)
        )
        request = RateRequest.of(self._space, rate_name(key), window, wait != 0, None)
        return RateLimit(self._space, (request,), wait)

    async def pause(self, key: str, seconds: Duration) -> None:
        """Stop a rate's grants for that long. It never shortens a pause."""
        name, seconds = rate_name(key), options.seconds("seconds", seconds, zero_ok=True)
        store = self._space.loop_state().store
        await result(store.pause(self._space.layout.rate_shard(name), name, seconds), name)

    def _request(
        self,
        key: str,
        wait: float | None,
        limit: int,
        ttl: Duration | None,
        max_hold: Duration | None,
    ) -> Request:
        return Request(
            key,
            self._space.layout.shard(key),
            self._space.ttl if ttl is None else options.seconds("ttl", ttl),
            limit if type(limit) is int and limit == 1 else options.holder_limit("limit", limit),
            wait != 0,
            max_hold if max_hold is None else options.seconds("max_hold", max_hold),
        )

    async def acquire(
        self, key: str, *, ttl: Duration, wait: Duration | None = None, limit: int = 1
    ) -> Lease:
        """A lease for exactly `ttl` that nobody renews, to hand to a job or another process."""
        wait = options.optional_seconds("wait", wait, zero_ok=True)
        ttl, limit = options.seconds("ttl", ttl), options.holder_limit("limit", limit)
        request = Request(key, self._space.layout.shard(key), ttl, limit, wait != 0, renewed=False)
        return await acquire(self._space, request, wait)

    async def restore(self, key: str, token: str) -> Lease:
        """The lease with this token, in any process. Raises LockLost if it is gone."""
        return Lease(await operator.restore(self._space, key, token), running_task())

    async def inspect(self, key: str) -> Snapshot:
        """Who holds a lock or a claim, or how much of a rate is used, and how many wait for it."""
        return (await operator.inspect(self._space, key))[1]

    def scan(self, pattern: str = "*") -> AsyncIterator[Snapshot]:
        """Every lock, claim and rate whose name matches a Redis glob pattern."""
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
        return operator.scan(self._space, pattern)

    async def backlog(self) -> list[Backlog]:
        """For each queue with parked jobs: how many, how old, and whether a worker serves it."""
        return await queues.backlog(self._space)

    async def force_release(self, key: str, *, token: str | None = None) -> bool:
        """Free one lock, claim or rate, or one holder of it. Returns whether anything was held."""
        return (await operator.force_release(self._space, key, token)).in_use

    def without_overlapping[F: Callable[..., Any]](
        self,
        key: KeysSpec | None = None,
        *,
        shared: bool = False,
        limit: NumberSpec = 1,
        on_busy: OnBusy = "defer",
        backoff: Backoff | Duration | Sequence[Duration] = _DEFAULT_BACKOFF,
        max_wait: Duration | None = None,
        ttl: Duration | None = None,
        max_hold: Duration | None = None,
        ordered: bool = False,
        order_timeout: Duration = 900,
    ) -> Callable[[F], F]:
        """Run at most `limit` calls of this job at a time for each key.

        `key` is a constant, a template over the arguments, a function of some of them, or a list.
        `limit` may be such a function too. With `shared`, other jobs and `lock(key)` compete for
        the same lock. A blocked job is called back when its turn comes, or with `on_busy="skip"`
        dropped. `ordered` keeps dispatch order.
        """
        order_timeout = options.seconds("order_timeout", order_timeout)
        rule = Overlap(
            spec=key,
            shared=shared,
            limit=limit if callable(limit) else options.holder_limit("limit", limit),
            when_busy=WhenBusy.of(on_busy, backoff, max_wait),
            ttl=options.optional_seconds("ttl", ttl),
            max_hold=options.optional_seconds("max_hold", max_hold),
            order_timeout=order_timeout if options.flag("ordered", ordered) else None,
        )
        return decorator(self._space, rule)

    def rate_limited[F: Callable[..., Any]](
        self,
        key: KeysSpec | None = None,
        *,
        limit: NumberSpec,
        per: Duration,
        cost: NumberSpec = 1,
        shared: bool = False,
        on_busy: OnBusy = "defer",
        backoff: Backoff | Duration | Sequence[Duration] = _DEFAULT_BACKOFF,
        max_wait: Duration | None = None,
    ) -> Callable[[F], F]:
        """Start jobs whose costs add up to at most `limit` in any `per` seconds, for each key.

        `limit` and `cost` may be functions of the job's arguments. With `shared`, other jobs and
        `rate_limit(key)` use the same rate. The rest is as for `without_overlapping`.
        """
        rule = Rate(
            spec=key,
            shared=shared,
            limit=limit,
            per=options.seconds("per", per),
            cost=cost,
            when_busy=WhenBusy.of(on_busy, backoff, max_wait),
        )
        return decorator(self._space, rule)

    def unique[F: Callable[..., Any]](
        self,
        key: KeySpec | None = None,
        *,
        until: Until = "finished",
        unique_for: Duration = 3600,
        shared: bool = False,
        on_duplicate: OnDuplicate = "skip",
    ) -> Callable[[F], F]:
        """Drop a dispatch of this job while another with the same key has the claim.

        With no `key`, all the arguments are the key. `unique_for` bounds how long a queued job
        keeps duplicates out, and with `until="expired"` it is the whole cooldown. With
        `until="tick"` it is the period, of which each admits one job.
        """
        rule = Unique(
            spec=key,
            shared=shared,
            until=options.choice("until", until, *get_args(Until)),
            unique_for=options.seconds("unique_for", unique_for),
            on_duplicate=options.choice("on_duplicate", on_duplicate, *get_args(OnDuplicate)),
        )
        return decorator(self._space, rule)

    def debounced[F: Callable[..., Any]](
        self,
        key: KeySpec | None = None,
        *,
        quiet: Duration,
        max_delay: Duration | None = None,
        shared: bool = False,
        backoff: Backoff | Duration | Sequence[Duration] = _DEFAULT_BACKOFF,
        max_wait: Duration | None = None,
    ) -> Callable[[F], F]:
        """Run only the last dispatch for each key, once there has been no other for `quiet`.

        A steady stream delays a run by at most `max_delay`, by default ten times `quiet`. Runs of
        one key never overlap. With no `key`, all the arguments are the key.
        """
        quiet = options.seconds("quiet", quiet, zero_ok=True)
        max_delay = options.optional_seconds("max_delay", max_delay, zero_ok=True)
        rule = Debounce(
            spec=key,
            shared=shared,
            quiet=quiet,
            max_delay=10 * quiet if max_delay is None else max_delay,
            when_busy=WhenBusy.of("defer", backoff, max_wait),
        )
        return decorator(self._space, rule)

    def hold_dispatches(self) -> AbstractAsyncContextManager[None]:
        """Send the jobs dispatched in this block when it ends cleanly, and none if it raises."""
        return holding.hold_dispatches()

    @overload
    def on[R](
        self, name: Literal["acquired"]
    ) -> Callable[[Callable[[Acquired], R]], Callable[[Acquired], R]]: ...
    @overload
    def on[R](
        self, name: Literal["released"]
    ) -> Callable[[Callable[[Released], R]], Callable[[Released], R]]: ...
    @overload
    def on[R](
        self, name: Literal["deferred"]
    ) -> Callable[[Callable[[Deferred], R]], Callable[[Deferred], R]]: ...
    @overload
    def on[R](
        self, name: Literal["skipped"]
    ) -> Callable[[Callable[[Skipped], R]], Callable[[Skipped], R]]: ...
    @overload
    def on[R](
        self, name: Literal["lost"]
    ) -> Callable[[Callable[[Lost], R]], Callable[[Lost], R]]: ...
    @overload
    def on[R](
        self, name: Literal["overtaken"]
    ) -> Callable[[Callable[[Overtaken], R]], Callable[[Overtaken], R]]: ...
    @overload
    def on[R](
        self, name: Literal["*"]
    ) -> Callable[[Callable[[Event], R]], Callable[[Event], R]]: ...
    def on(self, name: str) -> Callable[[Any], Any]:
        """A decorator that adds a listener, sync or async, for one event or for all ("*")."""
        self._space.listeners.names(name)

        def add[F: Callable[..., Any]](listener: F) -> F:
            self._space.listeners.add(name, listener)
            return listener

        return add

    def off(self, name: EventName | Literal["*"], listener: Callable[[Any], object]) -> None:
        """Remove a listener."""
        self._space.listeners.remove(name, listener)


def space_of(locks: Locks) -> LockSpace:
    """For the parts of this package that sit above `Locks`."""
    if not isinstance(locks, Locks):
        raise TypeError(f"locks must be an aiolocks.Locks, not {type(locks).__name__}")
    return locks._space
