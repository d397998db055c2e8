"""Registered classes that tell pickle what their state is."""

import dataclasses
import threading
import types
import typing

import attrs
import msgspec
import numpy as np
import pydantic
import pydantic.v1
import pytest

import msgxfer
from msgxfer import SerializationError, register
from msgxfer.codec import registry

from .support import assert_same, transfer

pytestmark = pytest.mark.usefixtures("own_registry")

T = typing.TypeVar("T")


def login(*bases, **methods):
    return type("Login", bases, {"__annotations__": {"user": str, "key": str}, **methods})


RECORDS = {
    "dataclass": lambda **hooks: dataclasses.dataclass(login(**hooks)),
    "attrs": lambda **hooks: attrs.define(login(**hooks)),
    "model": lambda **hooks: login(pydantic.BaseModel, __module__=__name__, **hooks),
    "old model": lambda **hooks: login(pydantic.v1.BaseModel, **hooks),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_what_getstate_hides_stays_behind(kind):
    cls = RECORDS[kind](
        __getstate__=lambda self: self.user,
        __setstate__=lambda self, user: self.__init__(user=user, key=""),
    )
    register(cls)
    header, frames = msgxfer.serialize(cls(user="ann", key="secret"))
    assert b"secret" not in header
    assert msgxfer.deserialize(header, frames) == cls(user="ann", key="")


def test_state_outside_the_attributes_arrives():
    table = {}

    @register
    @dataclasses.dataclass
    class Handle:
        name: str

        def __getstate__(self):
            return self.name, table[id(self)]

        def __setstate__(self, state):
            self.name, table[id(self)] = state
            self.lock = threading.Lock()

    sent = Handle("a")
    table[id(sent)] = np.arange(3)
    got = transfer(sent)
    assert got == sent and not got.lock.locked()
    assert_same(table[id(got)], np.arange(3))


@pytest.mark.parametrize(
    "decorate",
    [
        dataclasses.dataclass,
        dataclasses.dataclass(slots=True),
        attrs.frozen(slots=False, cache_hash=True),
    ],
)
def test_getstate_alone(decorate):
    @register
    @decorate
    class Box(typing.Generic[T]):
        content: T

        def __getstate__(self):
            return object.__getstate__(self)

    sent = Box[int](1)
    if Box.__hash__:
        hash(sent)
    assert transfer(sent) == Box(1)


@pytest.mark.parametrize(
    "base",
    [
        dataclasses.make_dataclass("Base", ["user", "key"]),
        typing.NamedTuple("Base", [("user", str), ("key", str)]),
        msgspec.defstruct("Base", ["user", "key"]),
    ],
)
def test_a_reduce_that_calls_the_class(base):
    @register
    class Login(base):
        def __reduce__(self):
            return Login, (self.user, "")

    assert transfer(Login("ann", "secret")) == Login("ann", "")


def test_a_reduce_that_only_passes_the_attributes_is_not_run():
    cls = RECORDS["dataclass"](__reduce__=lambda self: (pytest.fail, (self.user, self.key)))
    assert transfer(register(cls)("ann", "key")) == cls("ann", "key")


@pytest.mark.parametrize("reduced", ["NAME", (pytest.fail, ("ann",))])
def test_any_other_reduce_is_refused(reduced):
    cls = register(login(types.SimpleNamespace, __reduce__=lambda _: reduced))
    with pytest.raises(SerializationError, match=r"__reduce__.*encode and decode"):
        msgxfer.serialize(cls(user="ann", key="secret"))


def test_hooks_run_only_for_a_class_that_was_itself_registered():
    inner = RECORDS["dataclass"](__setstate__=lambda self, state: vars(self).update(state, key=""))
    outer = register(dataclasses.make_dataclass("Outer", [("login", inner)]))
    with pytest.raises(SerializationError, match="Login, is not registered"):
        transfer(outer(inner("ann", "secret")))
    register(inner)
    assert transfer(outer(inner("ann", "secret"))) == outer(inner("ann", ""))


@pytest.mark.parametrize("decorate", [dataclasses.dataclass(frozen=True, slots=True), attrs.frozen])
def test_generated_hooks_do_not_count(decorate):
    inner = decorate(login())
    outer = register(dataclasses.make_dataclass("Outer", [("login", inner)]))
    assert transfer(outer(inner("ann", "key"))) == outer(inner("ann", "key"))


def test_stored_attributes_open_without_the_hooks():
    stored = msgxfer.serialize(register(RECORDS["dataclass"]())("ann", "key"))
    cls = register(RECORDS["dataclass"](__setstate__=lambda *_: pytest.fail("ran")))
    assert msgxfer.deserialize(*stored) == cls("ann", "key")


@pytest.mark.parametrize("hooks", [{}, {"__getstate__": lambda self: vars(self)}])
def test_a_peer_cannot_call_a_constructor_that_no_hook_names(hooks):
    cls = register(RECORDS["dataclass"](__reduce__=lambda self: (type(self), ("ann", ""))))
    stored = msgxfer.serialize(cls("ann", "key"))
    registry.BY_NAME.clear()
    register(RECORDS["dataclass"](**hooks))
    with pytest.raises(SerializationError, match="decoding a Login"):
        msgxfer.deserialize(*stored)
