"""`rate_limited`: the costs of the jobs that start in any `per` seconds never exceed `limit`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ...leases.rates import RateRequest, Window, amount, rate_name
from ...leases.request import Request
from ...leases.space import LockSpace
from ...store.layout import Layout
from ...store.store import JobRef, Store
from ..keys import Number, NumberSpec, Parameters
from ..rule import Arguments, Rule
from ..stamp import Keys


@dataclass(frozen=True, eq=False, kw_only=True)
class Rate(Rule):
    decorator, kind, phase = "rate_limited", "rate", 40
    takes_lists = applies_to_direct_calls = True

    limit: NumberSpec
    per: float
    cost: NumberSpec
    _amounts: Sequence[Number] = field(default=())  # the limit and the cost

    def __post_init__(self) -> None:
        super().__post_init__()
        limit, cost = self.limit, self.cost
        if not callable(limit):
            Window.of(
                self.per, amount("limit", limit), 1 if callable(cost) else amount("cost", cost)
            )
        elif not callable(cost):
            amount("cost", cost)

    def for_function(self, name: str, parameters: Parameters, others: Sequence[Rule]) -> Self:
        specs = (("limit", self.limit), ("cost", self.cost))
        amounts = [Number(option, spec, amount, parameters, name) for option, spec in specs]
        return replace(super().for_function(name, parameters, others), _amounts=amounts)

    def render(self, arguments: Arguments) -> list[str]:
        self._window(lambda: arguments)  # so that a bad limit or cost fails the dispatch
        return [rate_name(key) for key in self.scoped_keys(arguments)]

    def requests(
        self, space: LockSpace, keys: Keys, arguments: Callable[[], Arguments], ref: JobRef
    ) -> list[Request]:
        window, joins_line = self._window(arguments), self.when_busy.on_busy == "defer"
        return [RateRequest.of(space, name, window, joins_line, ref) for name in keys.all]

    @classmethod
    def shard(cls, layout: Layout, key: str) -> str:
        return layout.rate_shard(key)

    @classmethod
    def clear(cls, store: Store, keys: Keys, dispatch: str) -> None:
        for key in keys.all:
            store.dismiss(store.layout.rate_shard(key), key, dispatch, "left")

    def _window(self, arguments: Callable[[], Arguments]) -> Window:
        return Window.of(self.per, *[each.of(lambda: arguments().values) for each in self._amounts])
