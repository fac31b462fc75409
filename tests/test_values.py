import datetime as dt
import enum
import math
import os
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from crewgraph import Agent, Crew, Runs, Task, node, tool
from crewgraph.checkpoints import encoding
from crewgraph.errors import InvalidValue, RunFailed
from crewgraph.testing import Call, ScriptedModel


class Colour(enum.Enum):
    RED = "red"


class Reading(BaseModel):
    model_config = ConfigDict(strict=True)
    when: dt.datetime
    level: float = Field(alias="Level")
    extra: dict[str, Any] = {}


class Login(BaseModel):
    password: SecretStr


class Base(BaseModel):
    a: int


class Derived(Base):
    b: int


class Blob(BaseModel):
    data: bytes


@dataclass
class Point:
    at: tuple[int, int]
    raw: bytes


def seen_fresh_and_resumed(value, annotation=None, store=None):
    seen = []

    def make():
        return value

    def use(make):
        seen.append(make)
        if len(seen) == 1:
            raise RuntimeError

    if annotation:
        make.__annotations__["return"] = annotation
    crew = Crew("c", [Task("make", make), Task("use", use)])
    with pytest.raises(RunFailed, match="at use"):
        crew.run(run_id="r", store=store)
    crew.resume("r", store=store)
    return seen


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (Colour.RED, Colour),
        ((1, "a"), tuple[int, str]),
        ((1, 2), tuple),
        ({3}, set[int]),
        ({1: "a"}, dict[int, str]),
        (dt.date(2027, 1, 2), dt.date),
        (dt.timedelta(days=1, microseconds=3), dt.timedelta),
        (Decimal("1.10"), Decimal),
        (UUID(int=5), UUID),
        (b"\xff\x00", bytes),
        (Point((1, 2), b"\xfe"), Point),
        (Reading(when=dt.datetime(2027, 1, 2), Level=math.inf), Reading),
        ([Reading(when=dt.datetime(2027, 1, 2), Level=math.nan)], list[Reading]),
        (math.nan, float),
        ({"a": [None, math.nan, -math.inf]}, None),
        ([2**64, -(10**400)], None),
        ([2**64], list[int]),
        ("a\x00b\n\t", None),
        ("lone \ud800", str),
        ({"__type__": "os.system", "$ref": "x", "~": "@0", "value": {"at": ""}}, None),
        ("@0", None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_successor_sees_the_same_value_fresh_and_resumed(value, annotation):
    assert list(map(repr, seen_fresh_and_resumed(value, annotation))) == [repr(value)] * 2


def test_without_an_annotation_both_see_the_json_form():
    value = {"t": (1, 2), "c": Colour.RED, "d": dt.date(2027, 1, 2), "m": Base(a=1), 5: {2, 1}}
    assert (
        seen_fresh_and_resumed(value) == [{"t": [1, 2], "c": "red", "d": "2027-01-02", "m": {"a": 1}, "5": [1, 2]}] * 2
    )


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=()))


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12))
def test_any_json_value_survives(value):
    fresh, resumed = seen_fresh_and_resumed(value, store=":memory:")
    assert ascii(fresh) == ascii(resumed)
    assert "\\ud" in ascii(value) or ascii(fresh) == ascii(value)  # two halves of a pair may join


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        ({"rows": [1, object()]}, None, r"output\.rows\[1\] is a object"),
        ({"raw": b"x"}, None, r"output\.raw is a bytes"),
        ({1: "a", "1": "b"}, None, "keys that become the same"),
        ({"n": 1 << 20000}, None, r"output\.n is an integer"),
        ("seven", int, "output: Input should be a valid integer"),
        (Login(password="x"), Login, r"output\.password"),
        (Derived(a=1, b=2), Base, r"output\.b would not be the same"),
        (Blob(data=b"\xff"), Blob, r"output\.data"),
    ],
    ids=range(8),
)
def test_a_value_that_cannot_be_kept_fails_naming_the_field(value, annotation, message):
    with pytest.raises(RunFailed, match=message):
        Crew("c", [Task("t", lambda: value, output=annotation)]).run()


def test_limits_on_size_and_nesting(monkeypatch):
    loop = []
    loop.append(loop)
    with pytest.raises(RunFailed, match="contains itself or is nested over 254"):
        node(lambda: loop).run()
    monkeypatch.setattr(encoding, "MAX_BYTES", 1 << 20)
    with pytest.raises(InvalidValue, match="the limit for one value is 1 MB"):
        node(lambda text: 1).run("x" * (2 << 20))


def test_a_successor_that_changes_its_copy_harms_no_other():
    tasks = [Task("a", lambda: [1]), Task("b", lambda a: a.append(2)), Task("c", lambda a, b: a)]
    assert Crew("c", tasks).run().output == [1]


def test_parameters_are_converted_by_their_annotations():
    def use(doc: Base, n: int):
        return doc.a + n

    assert node(use).run({"doc": Base(a=1), "n": "2"}).output == 3


def stored_size(turns, first):
    @tool(read_only=True)
    def fetch(n: int) -> str:
        return first if n == 0 else f"{n} " * 200

    model = ScriptedModel([*(Call("fetch", n=n) for n in range(turns)), "done"])
    Agent("a", model, tools=[fetch]).run("go", store=f"{turns}.db")
    return os.path.getsize(f"{turns}.db")


def test_the_store_grows_linearly():
    assert stored_size(200, "x") < 2.1 * stored_size(100, "x")
    assert 5_000_000 < stored_size(21, "x" * 5_000_000) < 5_200_000


def test_a_big_value_that_is_passed_along_is_stored_once():
    tasks = [Task("a", lambda: "x" * 3_000_000), Task("b", lambda a: a), Task("c", lambda a: 1)]
    Crew("c", tasks).run(run_id="r", store="s.db")
    assert os.path.getsize("s.db") < 3_100_000
    assert Runs("s.db").get("r").to_dict()["output"] == {"b": "x" * 3_000_000, "c": 1}
