import dataclasses
import enum
import inspect
import json
import sys
import uuid
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, NewType, Optional, TypedDict

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from aiolocks import Backoff, Locks, current_lease
from aiolocks.jobs.backoff import as_backoff
from aiolocks.jobs.job import Job
from aiolocks.jobs.stamp import Stamp
from testbed.processes import Process

LOCKS = Locks("redis://127.0.0.1:1")
ORDERED = LOCKS.without_overlapping(ordered=True)
ID = uuid.UUID(int=0xABC)
NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


class Colour(enum.Enum):
    RED = "red"


class Rank(enum.IntEnum):
    FIRST = 1


class Order(pydantic.BaseModel):
    customer: uuid.UUID
    total: Decimal = Decimal("1.50")


@dataclasses.dataclass
class Line:
    order: Order
    count: int = 1


def keys_of(function):
    job = Job(LOCKS._space, "job", function)

    def keys(*args, **kwargs):
        ((_, keys),) = job.apply(Stamp("id", "dispatch"), lambda: job.arguments(args, kwargs, 0))
        return "".join(keys.current)

    return keys


def taking(hint):
    async def job(value):
        pass

    if hint is not None:
        job.__annotations__["value"] = hint
    return job


@pytest.mark.parametrize(
    ("hint", "forms", "text"),
    [
        (int, [42, "42", "042", 42.0], "42"),
        (Optional[Annotated[NewType("Id", int), "doc"]], [42, "42"], "42"),  # noqa: UP045
        (float, [1, 1.0, "1"], "1.0"),
        (str, ["042"], "042"),
        (uuid.UUID, [ID, ID.hex, str(ID).upper()], str(ID)),
        (Colour, [Colour.RED, "red"], "red"),
        (Rank, [Rank.FIRST, 1], "1"),
        (Decimal, [Decimal("10.50"), "10.5", 10.5], "10.5"),
        (Decimal, [Decimal("1E+2"), 100], "100"),
        (date, [date(2027, 1, 2)], "2027-01-02"),
        (
            datetime,
            [NOON, NOON.astimezone(timezone(timedelta(hours=2))), str(NOON)],
            "2027-01-02T12:00:00Z",
        ),
        (set[int], [{1, 2}, [2, "1"]], "[1,2]"),
        (set[tuple[int, int]], [{(1, 2), (0, 3)}], "[[0,3],[1,2]]"),
        (None, [ID], str(ID)),
        (None, [NOON], "2027-01-02T12:00:00Z"),
        (None, [Decimal("1.50")], "1.50"),
        (None, [Colour.RED], "red"),
        (None, [{"a": 1, "b": (2,)}, {"b": [2], "a": 1}], '{"a":1,"b":[2]}'),
    ],
)
def test_a_value_has_one_key_in_every_form(hint, forms, text):
    lock = keys_of(LOCKS.without_overlapping("k:{value}", shared=True)(taking(hint)))
    claim = keys_of(LOCKS.unique()(taking(hint)))
    forms += [json.loads(to_json(form)) for form in forms]
    assert {lock(form) for form in forms} == {f"k:{text}"}
    assert len({claim(form) for form in forms}) == 1


@pytest.mark.parametrize("hint", [Line, "Line", None])
@pytest.mark.parametrize("key", ["{value.order.customer}", lambda value: value.order.customer])
def test_a_model_and_its_dict(hint, key):
    lock = keys_of(LOCKS.without_overlapping(key, shared=True)(taking(hint)))
    claim = keys_of(LOCKS.unique()(taking(hint)))
    line = Line(Order(customer=ID))
    forms = [line, json.loads(to_json(line)), *([{"order": {"customer": ID.hex}}] if hint else [])]
    assert {lock(form) for form in forms} == {str(ID)}
    assert len({claim(form) for form in forms}) == 1
    assert claim(line) != claim(Line(line.order, 2))


def test_positional_keyword_and_default_arguments():
    @LOCKS.unique()
    async def job(a, b=2, *rest, c=3, **extra):
        pass

    key = keys_of(job)
    assert len({key(1), key(a=1), key(1, 2), key(b=2, a=1, c=3)}) == 1
    assert len({key(1), key("1"), key(1, 3), key(1, 2, 3), key(1, c=4), key(1, d=4)}) == 6
    with pytest.raises(TypeError, match="no argument 'a'"):
        key(b=1)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.sampled_from(["{a}:{b}", "{a}{b}", "x{a}x{b}", "{a}\\{b}", "{a}{{{b}"]),
    st.text(":x\\{", max_size=3),
    st.text(":x\\{", max_size=3),
)
def test_a_unique_key_keeps_its_fields_apart(template, a, b):
    @LOCKS.unique(template)
    async def job(a: str, b: str):
        pass

    joined = [a + separator + b for separator in ("", ":", "x", "\\", "{")]
    pairs = {(s[:i], s[j:]) for s in joined for i in range(len(s) + 1) for j in (i, i + 1)}
    assert len({keys_of(job)(*pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize("key", [None, "{value}", lambda value: value, lambda value: f"k:{value}"])
def test_a_value_with_no_stable_text_names_its_parameter(key):
    with pytest.raises(TypeError, match="'value'"):
        keys_of(LOCKS.unique(key)(taking(None)))(object())


def test_a_str_that_hides_the_value_is_no_key():
    with pytest.raises(TypeError, match="'value': SecretStr"):
        keys_of(LOCKS.unique()(taking(None)))({"token": pydantic.SecretStr("a")})


async def job(ctx, order: Order, n: int = 1):
    pass


def generator():
    yield


@pytest.mark.parametrize(
    ("decorate", "text"),
    [
        (lambda: LOCKS.unique("{nope}")(job), r"'nope'.*\(order, n\)"),
        (lambda: LOCKS.unique("{order.nope}")(job), "Order has no 'nope'"),
        (lambda: LOCKS.unique("{ctx}")(job), "'ctx'"),
        (lambda: LOCKS.unique("{}")(job), "not one of its arguments"),
        (lambda: LOCKS.unique("{n")(job), "malformed"),
        (lambda: LOCKS.unique("{n!r}")(job), "!r"),
        (lambda: LOCKS.unique(lambda nope: nope)(job), "'nope'"),
        (lambda: LOCKS.unique(lambda *args: 1)(job), "by name"),
        (lambda: LOCKS.unique(job), r"missing its \(\)"),
        (lambda: LOCKS.unique(42), "key"),
        (lambda: LOCKS.unique(""), "empty"),
        (lambda: LOCKS.unique("x" * 1025), "too long"),
        (lambda: LOCKS.unique(until="done"), "until"),
        (lambda: LOCKS.unique(unique_for=0), "unique_for"),
        (lambda: LOCKS.unique(on_duplicate="drop"), "on_duplicate"),
        (lambda: LOCKS.unique(shared=True), "shared"),
        (lambda: LOCKS.unique()(LOCKS.unique()(job)), "twice"),
        (lambda: LOCKS.without_overlapping(shared=True), "shared"),
        (lambda: LOCKS.without_overlapping(on_busy="wait"), "on_busy"),
        (lambda: LOCKS.without_overlapping(ttl=0), "ttl"),
        (lambda: LOCKS.without_overlapping(backoff=0), "backoff"),
        (lambda: LOCKS.without_overlapping(backoff=[]), "backoff"),
        (lambda: LOCKS.without_overlapping(backoff=[1, 0]), "backoff"),
        (lambda: LOCKS.without_overlapping(backoff="1"), "backoff"),
        (lambda: LOCKS.without_overlapping(ordered=True, limit=2), "ordered"),
        (lambda: LOCKS.without_overlapping(ordered=True, on_busy="skip"), "ordered"),
        (lambda: LOCKS.without_overlapping(order_timeout=-1), "order_timeout"),
        (lambda: LOCKS.without_overlapping()(generator), "generator"),
        (lambda: ORDERED(LOCKS.unique()(ORDERED(job))), "twice"),
        (lambda: LOCKS.unique()(Locks("redis://x").without_overlapping()(job)), "same Locks"),
        (lambda: Backoff(0), "base"),
        (lambda: Backoff(factor=0.5), "factor"),
        (lambda: Backoff(jitter="some"), "jitter"),
    ],
)
def test_mistakes_fail_at_import(decorate, text):
    with pytest.raises((TypeError, ValueError), match=text):
        decorate()


def test_the_signature_is_kept():
    decorated = LOCKS.unique()(LOCKS.without_overlapping()(job))
    assert inspect.signature(decorated) == inspect.signature(job)
    assert inspect.iscoroutinefunction(decorated) and decorated.__name__ == "job"


def test_backoff_curves():
    plain = Backoff(jitter="none")
    assert [plain.delay(n) for n in (1, 2, 3, 10, 10**400)] == [1, 2, 4, 300, 300]
    for backoff, low, high in [
        (Backoff(timedelta(seconds=4)), 4, 8),
        (Backoff(4, jitter="full"), 0, 8),
        (as_backoff(6), 3, 6),
        (as_backoff([1, 10]), 5, 10),
    ]:
        delays = [backoff.delay(2) for _ in range(500)]
        middle = (low + high) / 2
        assert low < min(delays) < middle < max(delays) <= high
    assert 5 <= as_backoff([1, 10]).delay(99) <= 10


async def test_the_key_is_the_same_in_producer_worker_and_direct_call(app, locks):
    @app.job(locks.without_overlapping("{order.customer}:{colour}:{when}:{n}"))
    async def job(order: Order, colour: Colour, when: datetime, n: int = 7):
        return current_lease().key

    args = (Order(customer=ID), Colour.RED, NOON)
    await app.start_worker()
    handles = [await app.send(job, *args), await app.send_around(job, *args, "7")]
    keys = {await app.call(job, *args), *[await app.result(handle) for handle in handles]}
    assert list(keys) == [f"job:{ID}:red:2027-01-02T12:00:00Z:7"]


MODULE = """
import asyncio, sys, aiolocks
locks = aiolocks.Locks(sys.argv[1])
@locks.without_overlapping()
async def job():
    print(aiolocks.current_lease().key)
asyncio.run(job())
"""


async def test_the_key_is_the_same_under_main(server, tmp_path, spawn):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/tasks.py").write_text(MODULE)
    for way in (["shop/tasks.py"], ["-m", "shop.tasks"], ["-c", "import shop.tasks"]):
        process = spawn(Process(sys.executable, *way, server.url, cwd=tmp_path))
        await process.exited()
        assert process.output == "shop.tasks.job\n"


@dataclasses.dataclass
class Shipment:
    id: uuid.UUID
    carrier: OnlyForTypeCheckers = None  # noqa: F821


class Parcel(TypedDict, total=False):
    id: uuid.UUID
    carrier: OnlyForTypeCheckers  # noqa: F821


def by_id(id: OnlyForTypeCheckers):  # noqa: F821
    return id


@pytest.mark.parametrize("key", ["{id}", by_id, "{shipment}", "{parcel}"])
def test_a_name_that_only_type_checkers_see_spoils_no_other_hint(key):
    @LOCKS.without_overlapping(key)
    async def job(id: uuid.UUID, shipment: Shipment, parcel: Parcel, db: list[Unseen] = ()):  # noqa: F821
        pass

    keys = keys_of(job)
    assert keys(ID, Shipment(ID), {"id": ID}) == keys(ID.hex, {"id": ID.hex}, {"id": ID.hex})


def test_a_hint_may_name_a_class_that_is_defined_after_the_job():
    @LOCKS.without_overlapping("{late}")
    async def job(late: Late):
        pass

    @dataclasses.dataclass
    class Late:
        id: uuid.UUID

    keys = keys_of(job)
    assert keys(Late(ID)) == keys({"id": ID.hex})
