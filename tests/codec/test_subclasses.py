"""`register` with subclasses, with a class that is defined again, and over a built-in encoding."""

import abc
import array
import dataclasses
import pathlib

import pytest

import msgxfer
from tests.support import frames

from .support import transfer

pytestmark = pytest.mark.usefixtures("own_registry")


def test_the_nearest_base_serves_and_an_own_registration_wins():
    class Base: ...

    class Middle(Base): ...

    class Leaf(Middle): ...

    class Own(Leaf): ...

    for cls, subclasses in [(Middle, True), (Base, True), (Own, False)]:
        msgxfer.register(cls, encode=lambda _, n=cls.__name__: n, decode=str, subclasses=subclasses)
    sent = [Base(), Middle(), Leaf(), Own(), type("Below", (Own,), {})()]
    assert transfer(sent) == ["Base", "Middle", "Middle", "Own", "Middle"]
    with pytest.raises(TypeError, match="needs encode"):
        msgxfer.register(Base, subclasses=True)


def test_a_base_that_has_no_instances_is_used_or_the_error_says_how():
    class AnyArray(abc.ABC):  # noqa: B024
        pass

    AnyArray.register(array.array)
    for base, value in [(pathlib.Path, pathlib.Path("a")), (AnyArray, array.array("b"))]:
        msgxfer.register(base, encode=lambda _: "mine", decode=str)
        with pytest.raises(msgxfer.SerializationError, match="subclasses=True"):
            frames.encode(value, False)
        msgxfer.register(base, encode=lambda _: "mine", decode=str, subclasses=True)
        assert transfer(value) == "mine"


def test_a_registration_wins_over_an_adapter():
    msgxfer.register(range, encode=list, decode=tuple)
    assert transfer(range(2)) == (0, 1)


def test_a_class_that_is_defined_again_replaces_the_earlier_one():
    def run_the_cell():
        return msgxfer.register(dataclasses.make_dataclass("Cell", ["x"]))

    old, new = run_the_cell(), run_the_cell()
    assert transfer([old(1), new(2)]) == [new(1), new(2)]
    with pytest.raises(ValueError, match="already registered"):
        msgxfer.register(dataclasses.make_dataclass("Other", ["x"]), name="Cell")
