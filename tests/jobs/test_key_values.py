import dataclasses
import enum
import functools
import json
import os
import pickle
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from hashlib import blake2b
from numbers import Integral
from typing import NamedTuple, TypedDict
from uuid import UUID

import attrs
import msgpack
import msgspec
import pydantic
import pytest
from pydantic_core import to_jsonable_python

from aiolocks.jobs.keys import Key, Parameters, digest

ID = UUID(int=7)
UNSET = object()
Colour = enum.Enum("Colour", {"RED": "red"})
Wine = enum.Enum("Wine", {"RED": "red"})


@dataclasses.dataclass
class Invoice:
    id: int


class Refund(Invoice):
    pass


class Account(pydantic.BaseModel):
    seats: dict[int, Colour] = {}
    token: str = pydantic.Field("", exclude=True)
    _tenant: str = ""

    def of(self, tenant):
        self._tenant = tenant
        return self


class Small(pydantic.BaseModel):
    id: int


class Big(Small):
    size: int


class Struct(msgspec.Struct, rename="camel", tag=True):
    user_id: UUID
    note: str | msgspec.UnsetType = msgspec.UNSET


@attrs.define
class Attrs:
    amount: Decimal


class Pair(NamedTuple):
    id: UUID
    amount: Decimal


class Row(TypedDict):
    amount: Decimal


@Integral.register
class Int64:
    def __int__(self):
        return 7


def taking(hint):
    def job(value): ...

    job.__annotations__ = {} if hint is None else {"value": hint}
    return Parameters(job)


def keys(hint, value, **options):
    parameters, values = taking(hint), {"value": value}
    return (
        digest(["value"], values, parameters, "job", **options),
        Key("{value}", parameters, "job", True).render(values),
    )


@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (Invoice | Refund, [Invoice(7), Refund(7)]),
        (Invoice, [Invoice(7), Refund(7)]),
        (list[Invoice | Refund], [[Invoice(7)], [Refund(7)]]),
        (Colour | Wine | str, [Colour.RED, Wine.RED, "red"]),
        (None, [[1], [True], [1.0], ["1"], [b"1"], {1: 0}, {"1": 0}, {"\x001": 0}, b"a", "a"]),
        (list[int] | list[str], [[1], ["1"]]),
        (Small | Big, [{"id": 1, "size": 1}, {"id": 1, "size": 2}]),
        (None, [{ID: 1, str(ID): 0}, {ID: 2, str(ID): 0}]),
        (bytes, [b"\xff", b"\\xff"]),
        (float, [2**53, 2**53 + 1]),
        (Account, [Account(), Account(token="a"), Account().of("a"), Account().of("b")]),
    ],
)
def test_unequal_arguments_have_different_keys(hint, values):
    for column in zip(*(keys(hint, value) for value in values), strict=True):
        assert len(set(column)) == len(values)


def test_unannotated_classes_differ_where_the_job_receives_them():
    values = [Invoice(7), Refund(7), {"id": 7}, Colour.RED, Wine.RED, "red", {1}, [1]]
    for column in zip(*(keys(None, value, keeps_classes=True) for value in values), strict=True):
        assert len(set(column)) == len(values)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Struct, Struct(ID)),
        (Attrs, Attrs(Decimal("1.50"))),
        (Pair, Pair(ID, Decimal("1.50"))),
        (Row, {"amount": Decimal("1.50")}),
        (dict[int, list[Decimal | None]], {1: [Decimal("1.50"), None]}),
        (Invoice | Account, Account(seats={1: Colour.RED})),
        (Small | Big, Big(id=1, size=2)),
        (Decimal | UUID, Decimal("1.50")),
        (timedelta, -timedelta(days=400, microseconds=5)),
        (Fraction, Fraction(1, 3)),
        (complex, 1 + 2j),
        (bytes, b"abc"),
    ],
)
def test_an_annotated_value_keeps_its_key_through_serializers(hint, value):
    flatten = msgspec.to_builtins if hint in (Struct, Attrs) else to_jsonable_python
    data = flatten(value)
    trips = [
        pickle.loads(pickle.dumps(value)),
        json.loads(json.dumps(data)),
        msgpack.unpackb(msgpack.packb(data)),
    ]
    assert {keys(hint, trip) for trip in trips} == {keys(hint, value)}


@pytest.mark.parametrize(
    ("hint", "value", "text"),
    [
        (None, 7, "7"),
        (None, Int64(), "7"),
        (Invoice, Invoice(7), '{"id":7}'),
        (Account, Account(seats={1: Colour.RED}), '{"seats":{"1":"red"}}'),
    ],
)
def test_plain_values_are_plain_json(hint, value, text):
    hashed = blake2b(f'{{"value":{text}}}'.encode(), digest_size=16).hexdigest()
    assert keys(hint, value) == (hashed, text)


def test_values_that_are_never_sent_need_no_text():
    class Service:
        def job(self, client, n: UUID, option=UNSET): ...

    parameters = Parameters(functools.partial(Service().job, client=object()))

    def key(**kwargs):
        values = parameters.bind((), kwargs)
        rendered = Key("{n}:{option}", parameters, "job", True).render(values)
        return digest(parameters.arguments, values, parameters, "job"), rendered

    assert key(n=ID) == key(n=ID.hex) != key(n=ID, option=None)
    with pytest.raises(TypeError, match="'option'"):
        key(n=ID, option=object())


def nested(depth, width):
    return functools.reduce(lambda inner, _: [inner] * width, range(depth), [])


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("hint", "make", "cause"),
    [
        (Decimal, lambda: "1e2000000000", "digits"),
        (list[Fraction], lambda: ["1e-2000000000"], "digits"),
        (int, lambda: 10**5000, "digits"),
        (None, lambda: nested(20, 2), "values"),
        (Invoice, lambda: Invoice(nested(60, 2)), "values"),
        (None, lambda: nested(5000, 1), "deep"),
        (None, lambda: ["x" * 10**6] * 10**4, "characters"),
        (None, cycle, "itself"),
    ],
)
def test_explosive_values_are_refused(hint, make, cause):
    with pytest.raises(ValueError, match=f"'value'.*{cause}"):
        keys(hint, make())


def test_large_ordinary_values_work():
    assert keys(str, "x" * 10**6) != keys(str, "x" * 10**6 + "y")
    assert keys(list[int], list(range(100_000))) == keys(None, list(range(100_000)))


def test_a_constant_that_names_a_parameter_is_refused():
    with pytest.raises(ValueError, match=r"write '\{value\}'"):
        Key("value", taking(None), "job", True)


SPECS = """
import functools
from aiolocks.jobs.keys import Key, Parameters
def closing(prefix, client): return lambda value: client and prefix + value
def joined(prefix, value): return prefix + value
class Prefixed:
    def __init__(self, prefix): self.prefix, self.client = prefix, object()
    def __call__(self, value): return self.prefix + value
for spec in [
    "a{value}", "b{value}", lambda value: value.lower(), lambda value: value.upper(),
    lambda value: [v in {"a", "b", "c"} for v in value],
    lambda value: [v in {"a", "b", "d"} for v in value],
    closing("a", object()), closing("b", object()), Prefixed("a"), Prefixed("b"),
    functools.partial(joined, "a"), functools.partial(joined, "b"),
]:
    print(Key(spec, Parameters(lambda value: None), "job", True).fingerprint)
"""


def test_a_fingerprint_follows_the_source_and_not_the_process():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", "\n" * seed + SPECS],
            env={**os.environ, "PYTHONHASHSEED": str(seed)},
        ).split()
        for seed in (1, 2)
    )
    assert first == second and len(set(first)) == 12
