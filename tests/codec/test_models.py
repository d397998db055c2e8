"""`register` with no functions: models, attrs classes and structs, and the classes in fields."""

import dataclasses
import datetime as dt
import enum
import pickle
import sys
import types
import typing
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Optional, TypedDict

import attrs
import msgspec
import numpy as np
import pydantic
import pydantic.v1
import pytest
from hypothesis import given
from hypothesis import strategies as st

import msgxfer
from msgxfer import SerializationError, register
from msgxfer.codec import registry

from .support import assert_same, through_serialize, transfer
from .test_properties import seeded

pytestmark = pytest.mark.usefixtures("own_registry")


class Mode(enum.StrEnum):
    FAST = "fast"
    EXACT = "exact"


class Tool(pydantic.BaseModel, frozen=True):
    name: str


class Search(Tool):
    depth: int = 1


class Job(pydantic.BaseModel, extra="allow"):
    n: int = pydantic.Field(16, alias="maxTokens")
    doubled: Annotated[int, pydantic.AfterValidator(lambda value: 2 * value)] = 0
    hidden: float = pydantic.Field(0.0, exclude=True)
    mode: Mode = Mode.FAST
    tools: list[Tool] = []
    pair: tuple[int, ...] | list[int] = ()
    parent: Optional["Job"] = None
    _attempts: int = 0


@attrs.define
class Slotted:
    _size: int = attrs.field(converter=lambda value: value + 1)
    mode: Mode
    note: str = attrs.field(init=False, default="")


@attrs.frozen(slots=False, cache_hash=True)
class Hashed:
    text: str


class Packed(msgspec.Struct, rename="upper", kw_only=True):
    count: int
    inner: Slotted | None = None
    maybe: int | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self):
        self.count += 1


def test_an_alias_a_validator_and_what_was_set():
    register(Job)
    sent = Job(maxTokens=999, doubled=2, hidden=1.5, other=np.arange(3))
    sent._attempts = 7
    got = transfer(sent)
    assert (got.n, got.doubled, got.hidden, got._attempts) == (999, 4, 1.5, 7)
    assert got.model_fields_set == {"n", "doubled", "hidden", "other"}
    assert_same(got.other, sent.other)
    got.mode = Mode.EXACT
    assert "mode" not in transfer(sent).model_fields_set


def test_a_subclass_in_a_field_of_its_bases_type_is_refused_or_kept():
    register(Job)
    sent = Job(tools=[Search(name="a", depth=3)])
    with pytest.raises(SerializationError, match=r"tools\[0\]: .*Search, is not registered"):
        transfer(sent)
    register(Search)
    assert transfer(sent) == sent


def test_the_values_that_pydantic_itself_makes():
    @register
    class Site(pydantic.BaseModel):
        since: dt.datetime
        url: pydantic.HttpUrl
        database: pydantic.PostgresDsn
        key: pydantic.SecretStr
        host: pydantic.IPvAnyAddress
        quota: pydantic.ByteSize

    sent = Site(
        since="2020-01-01T10:00:00-02:30",
        url="https://example.com/é?a=b",
        database="postgres://u:p@a:1,b:2/c",
        key="secret",
        host="::1",
        quota="1KiB",
    )
    got = transfer(sent)
    assert type(got.quota) is pydantic.ByteSize
    assert got == sent and repr(got) == repr(sent) and got.key.get_secret_value() == "secret"


def test_a_struct_can_hold_undecoded_json():
    @register
    class Envelope(msgspec.Struct):
        body: msgspec.Raw

    got = transfer(msgspec.json.decode(b'{"body": [1, 2]}', type=Envelope))
    assert type(got.body) is msgspec.Raw and bytes(got.body) == b"[1, 2]"


def test_root_generic_empty_and_first_generation_models():
    item = typing.TypeVar("item")

    class Box(pydantic.BaseModel, typing.Generic[item]):
        content: item

    class Empty(pydantic.BaseModel): ...

    class Old(pydantic.v1.BaseModel):
        n: int = pydantic.v1.Field(16, alias="maxTokens")
        unset: int = 0

    class Root(pydantic.RootModel[list[Box[Tool]]]): ...

    sent = [Root([{"content": {"name": "a"}}]), Empty(), Old(maxTokens=999)]
    for each in sent:
        register(type(each))
    got = transfer(sent)
    assert got == sent and repr(got) == repr(sent) and got[2].__fields_set__ == {"n"}


def test_a_model_with_other_fields_is_not_filled_with_defaults():
    register(Search)
    stored = msgxfer.serialize(Search(name="a"))
    registry.BY_NAME.clear()
    register(Tool, name="Search")
    with pytest.raises(SerializationError, match="has the fields"):
        msgxfer.deserialize(*stored)


@pytest.mark.parametrize(
    "cls",
    [
        Hashed,
        attrs.make_class(
            "Slots", ["text"], slots=True, frozen=True, unsafe_hash=True, cache_hash=True
        ),
        msgspec.defstruct("Struct", ["text"], frozen=True, cache_hash=True),
    ],
)
def test_a_cached_hash_stays_behind(cls):
    register(cls)
    sent = cls("a")
    before = msgxfer.serialize(sent)
    assert transfer({sent: 1})[cls("a")] == 1
    assert msgxfer.serialize(sent) == before


def test_a_namespace():
    register(types.SimpleNamespace)
    got = transfer(types.SimpleNamespace(a=np.ones(2), b=types.SimpleNamespace()))
    assert_same(vars(got), {"a": np.ones(2), "b": types.SimpleNamespace()})


def test_raw_msgspec_data_is_not_taken_for_an_array():
    with pytest.raises(SerializationError, match="Raw, is not registered"):
        transfer(msgspec.Raw(b"1"))


texts, modes = st.text(max_size=4), st.sampled_from(Mode)
fields = {
    "maxTokens": st.integers(),
    "doubled": st.integers(),
    "hidden": st.floats(allow_nan=False),
    "mode": modes,
    "tools": st.lists(st.builds(Tool, name=texts) | st.builds(Search, name=texts), max_size=2),
    "pair": st.tuples(st.integers()) | st.lists(st.integers(), max_size=1),
    "extra": st.sets(texts, max_size=2) | st.datetimes() | st.binary(max_size=3),
}
jobs = st.recursive(
    st.fixed_dictionaries({}, optional=fields).map(Job.model_validate),
    lambda parents: st.builds(Job, parent=parents),
    max_leaves=2,
)
slotted = st.builds(Slotted, st.integers(), modes)
structs = st.builds(Packed, count=st.integers(), inner=st.none() | slotted)


@seeded
@given(sent=jobs | slotted | structs | st.builds(Hashed, texts))
def test_generated_models(sent):
    for cls in (Job, Search, Packed, Hashed):
        register(cls)
    got = through_serialize(sent)
    assert type(got) is type(sent) and got == sent
    if type(sent) is Job:
        assert got.__getstate__() == pickle.loads(pickle.dumps(sent)).__getstate__()
        assert (type(got.pair), type(got.mode)) == (type(sent.pair), Mode)


@dataclasses.dataclass
class Leaf:
    value: int = 0


class Entry(TypedDict):
    leaf: Leaf


Alias = dict[str, "Leaf"]
Recursive = list["Recursive | Leaf"]
Bounded = typing.TypeVar("Bounded", bound=Leaf)


def holder_of(annotation):
    @dataclasses.dataclass
    class Holder:
        field: annotation

    return Holder


HOLD_A_LEAF = [
    *[Leaf, Leaf | None, dict[str, list[tuple[int, Leaf]]], Annotated[Leaf, {}], Entry, Bounded],
    *[typing.NewType("New", Leaf), list["Leaf"], typing.Sequence["Leaf"], Alias, Recursive],
    *["Leaf", "list[Optional['Leaf']]", "Alias", "Annotated[Leaf, f(1)]", "torch.Tensor | Leaf"],
    NamedTuple("Pair", [("leaf", Leaf)]),
    attrs.make_class("Typed", {"leaf": attrs.field(type=Leaf)}),
]
HOLD_NONE = [
    *[ClassVar[Leaf], type[Leaf], typing.Callable[[], Leaf], Annotated[int, Leaf], Any],
    *["ClassVar[Leaf]", "type[Leaf]", "Literal['Leaf']", "Annotated[int, Leaf]", "not Python!"],
]


@pytest.mark.parametrize("annotation", HOLD_A_LEAF + HOLD_NONE, ids=str)
def test_the_classes_in_fields_are_registered_too(annotation):
    holder = holder_of(annotation)
    register(holder)
    if annotation in HOLD_A_LEAF:
        assert transfer(holder(Leaf(1))) == holder(Leaf(1))
    else:
        with pytest.raises(SerializationError, match="Leaf, is not registered"):
            transfer(Leaf(1))


@pytest.mark.parametrize("annotation", [Literal[Mode.FAST], "Literal[Mode.FAST]"], ids=str)
def test_so_is_the_enum_of_a_literal(annotation):
    holder = holder_of(annotation)
    register(holder)
    assert transfer(Mode.FAST) is Mode.FAST


def test_numpys_own_subclasses_keep_their_encodings():
    register(holder_of(np.ma.MaskedArray | np.recarray | np.ndarray))
    assert not {np.ma.MaskedArray, np.recarray, np.ndarray} & set(registry.BY_TYPE)


PROGRAM = """
from __future__ import annotations
import dataclasses, msgxfer

@msgxfer.register
@dataclasses.dataclass
class Outer:
    inner: Inner

@dataclasses.dataclass
class Inner:
    value: int
"""


def test_a_class_that_is_defined_later_is_found_on_both_ends(monkeypatch):
    def start():
        registry.BY_TYPE.clear(), registry.BY_NAME.clear()
        monkeypatch.setitem(sys.modules, "program", module := types.ModuleType("program"))
        exec(PROGRAM, vars(module))
        return module.Outer(module.Inner(1))

    stored, wanted = msgxfer.serialize(start()), start()
    assert msgxfer.deserialize(*stored) == wanted


def test_a_call_of_register_wins_over_what_a_field_implied():
    class Base: ...

    child = dataclasses.make_dataclass("Child", [], bases=(Base,))
    holder = holder_of(Leaf | Mode | child)
    register(holder)
    register(Leaf, name="other", encode=lambda _: "mine", decode=str)
    register(Base, encode=lambda _: "base", decode=str, subclasses=True)
    register(Tool, name="Mode")
    register(holder)
    assert transfer([Leaf(), child(), Tool(name="a")]) == ["mine", "base", Tool(name="a")]
    assert transfer(Mode.FAST) is Mode.FAST and "Leaf" not in registry.BY_NAME


def test_classes_of_one_name_are_told_apart_in_any_order():
    first, second = (enum.Enum("State", "ON", module=module) for module in ("a", "b"))
    register(holder_of(first | second))
    stored = msgxfer.serialize([first.ON, second.ON])
    registry.BY_TYPE.clear(), registry.BY_NAME.clear()
    register(holder_of(second))
    register(holder_of(first))
    assert msgxfer.deserialize(*stored) == [first.ON, second.ON]
