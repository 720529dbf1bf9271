"""What a rule is. Dispatching and running loop over a job's rules, and know none by name."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, cast

from .. import frameworks, options
from ..events import DeferReason, SkipReason
from ..leases.loop_state import LoopState
from ..leases.request import Request
from ..leases.space import LockSpace
from ..options import Duration
from ..snapshot import Holder
from ..store.layout import Layout, encode_key
from ..store.replies import Rival
from ..store.store import Answer, JobRef, Store
from .backoff import Backoff, as_backoff
from .keys import Key, KeyList, KeysSpec, Parameters, digest
from .stamp import Keys, Stamp

log = logging.getLogger("aiolocks")

OnBusy = Literal["defer", "skip"]

# Says whether the framework has lost, or finished with, the job that has a claim.
IsGone = Callable[[Rival], Awaitable[bool]]


class Arguments(NamedTuple):
    """One call of a job."""

    job: str  # the name that its unshared keys start with
    values: Mapping[str, Any]
    parameters: Parameters
    sent: Sequence[str]  # the parameters that a caller gives
    due_at: float  # when it is to run, on the wall clock
    keeps_classes: bool = False  # they travel by pickle, so a record arrives as what it was

    def digest(self) -> str:
        return digest(
            self.sent, self.values, self.parameters, self.job, keeps_classes=self.keeps_classes
        )


class Wait(NamedTuple):
    """The job is not to start yet. Without a `delay` it comes back after its backoff."""

    key: str
    reason: DeferReason
    delay: float | None = None
    holder: Holder | None = None
    position: int = 0  # in the line, if it stands in one


class Drop(NamedTuple):
    """The job is not to be sent, or never to run."""

    key: str
    reason: SkipReason
    holder: Holder | str
    queue: str = ""  # the holder's
    on_duplicate: str = "skip"
    rival_job_id: str | None = None  # if `holder` is only text


class Queued(NamedTuple):
    """The job is in its queue, or parked, and is due in that many seconds."""

    due_in: float = 0.0


# What became of a send or a pick-up. "over": the job was never sent, or will not run again.
Outcome = Queued | Literal["over"]


class Permit:
    """Something that a rule has taken for a job, and has to give back or pass on."""

    async def confirm(self) -> Wait | Drop | None:
        """Every lease has been won, so the body starts unless this objects."""
        return None

    def end(self, outcome: Outcome) -> Answer[Any] | None:
        return None


@dataclass(frozen=True, slots=True)
class WhenBusy:
    """What a job does while a key blocks it."""

    on_busy: OnBusy = "defer"
    backoff: Backoff = field(default_factory=Backoff)
    max_wait: float | None = None

    @classmethod
    def of(
        cls,
        on_busy: OnBusy,
        backoff: Backoff | Duration | Sequence[Duration],
        max_wait: Duration | None,
    ) -> WhenBusy:
        return cls(
            options.choice("on_busy", on_busy, "defer", "skip"),
            as_backoff(backoff),
            options.optional_seconds("max_wait", max_wait, zero_ok=True),
        )


class Step(Protocol):
    """A send or a pick-up, as a rule sees it."""

    space: LockSpace
    loop_state: LoopState
    stamp: Stamp
    ref: JobRef
    is_gone: IsGone | None
    permits: list[Permit]  # add one before awaiting it, so that a cancellation undoes it


class Send(Step, Protocol):
    delay: float
    held_back: bool  # whether the queue really waits out the delay
    sender_permits: Sequence[Permit]  # of the running job that is sending this one


class Start(Step, Protocol):
    token: str  # names this pick-up
    ttl: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule(ABC):
    """A subclass has its options as fields, renders its keys, and overrides the hooks it needs."""

    decorator: ClassVar[str]  # its name on `Locks`
    kind: ClassVar[str]  # its name in stamps
    phase: ClassVar[int]  # hooks run in this order, whatever that of the decorators
    by_kind: ClassVar[dict[str, type[Rule]]] = {}

    spec: KeysSpec | None
    shared: bool = False
    when_busy: WhenBusy = field(default_factory=WhenBusy)
    ttl: float | None = None  # of its leases, if not the usual one
    key: Key | KeyList | None = None  # set by `for_function`

    # What the rest of the library has to know of it.
    # With one key, different values never render as the same text. Lists are taken as written.
    takes_lists: ClassVar[bool] = False
    drops_duplicates: ClassVar[bool] = False  # a job has one such rule at most
    has_lease: ClassVar[bool] = False  # the body runs under a lease, and is stopped at its loss
    applies_to_direct_calls: ClassVar[bool] = False
    can_block: ClassVar[bool] = True  # often enough that a worker has to be able to park it

    def __init_subclass__(cls) -> None:
        if Rule.by_kind.setdefault(cls.kind, cls) is not cls:
            raise TypeError(f"two rules are of the kind {cls.kind!r}")

    def __post_init__(self) -> None:
        spec = self.spec
        if inspect.iscoroutinefunction(spec) or frameworks.is_registered_task(spec):
            raise TypeError(
                "key must be a string or a plain function. "
                f"Is @locks.{self.decorator}() missing its ()?"
            )
        if isinstance(spec, tuple) and self.takes_lists:
            raise TypeError("key is a tuple, which could mean one key or several: write a list")
        is_list = self.takes_lists and isinstance(spec, list | Set)
        for each in (
            options.keys("key", cast(Any, spec)) if is_list else [spec] * (spec is not None)
        ):
            if isinstance(each, str):
                encode_key(each)
            elif not callable(each):
                raise TypeError(f"key must be a string or a function, not {type(each).__name__}")
        if options.flag("shared", self.shared) and spec is None:
            raise ValueError("shared=True needs a key, as that is all that the jobs have in common")

    def for_function(self, name: str, parameters: Parameters, others: Sequence[Rule]) -> Self:
        """The rule as it applies to a function that has these `others` already."""
        twin = next((each for each in others if each.drops_duplicates), None)
        if self.drops_duplicates and twin is not None:
            raise TypeError(
                f"{name} has {twin.decorator} already, and its duplicates cannot be dropped twice"
            )
        if self.spec is None:
            return replace(self)
        if self.takes_lists:
            return replace(self, key=KeyList(self.spec, parameters, name))
        return replace(self, key=Key(cast(Any, self.spec), parameters, name, apart=True))

    @property
    def needs_parking(self) -> bool:
        """Whether it could deadlock if blocked jobs waited in their worker slots."""
        return False

    @property
    def needs_sender(self) -> bool:
        """Whether it works less well for a job that was sent around the integration."""
        return False

    def definition(self, job: str, sent: Sequence[str]) -> tuple[object, ...]:
        """All that decides its keys, apart from the arguments."""
        return self.kind, "" if self.shared else job, self.key.fingerprint if self.key else sent

    @abstractmethod
    def render(self, arguments: Arguments) -> list[str]:
        """Its keys for this call."""

    def scoped_keys(self, arguments: Arguments) -> list[str]:
        """The usual keys: what was written, after the job's name unless it is shared."""
        if self.key is None:
            return [arguments.job]
        keys = self.key.render_all(arguments.values)
        return keys if self.shared else [f"{arguments.job}:{key}" for key in keys]

    def identity(self, arguments: Arguments) -> str:
        """For a rule that tells equal jobs. With no key, that is by all of their arguments."""
        key = self.key.render(arguments.values) if isinstance(self.key, Key) else arguments.digest()
        return f"{'' if self.shared else arguments.job}:{key}"

    async def on_send(self, send: Send, keys: Keys) -> Drop | None:
        return None

    async def on_start(self, start: Start, keys: Keys) -> Wait | Drop | None:
        return None

    def requests(
        self, space: LockSpace, keys: Keys, arguments: Callable[[], Arguments], ref: JobRef
    ) -> list[Request]:
        """The leases that the body needs. A direct call's `ref` has no `job_id`."""
        return []

    def abandon(self, store: Store, keys: Keys, dispatch: str, vanished: bool) -> None:
        """The job will not run: it was dropped or, unknown to us, has `vanished` from its queue."""
        self.clear(store, keys, dispatch)

    @classmethod
    def shard(cls, layout: Layout, key: str) -> str:
        return layout.shard(key)

    @classmethod
    def clear(cls, store: Store, keys: Keys, dispatch: str) -> None:
        """Free all that a rule of this kind keeps for a dispatch."""
        return None


@cache
def warn_of_missing_sender(job: str, decorator: str) -> None:
    log.warning(
        "%r has @locks.%s but was sent without the sender's part, so its duplicates and its order "
        "are only dealt with as it reaches a worker. %s",
        job,
        decorator,
        frameworks.HOW_TO_SEND,
    )
