"""Users' own types, and the pickle fallback."""

import collections
import dataclasses
import enum
import fractions
import typing

import numpy as np
import pytest

from msgxfer.codec import registry
from msgxfer.codec.registry import register
from msgxfer.errors import SerializationError
from tests.support import frames

from .support import assert_same, payload_of, queued, through_serialize, transfer


@pytest.fixture(autouse=True)
def empty_registry(own_registry):
    for table in own_registry:
        table.clear()


@dataclasses.dataclass
class Sample:
    data: object
    label: str = "none"
    count: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        self.count += 1
        self.extra = "set later"


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Key:
    parts: tuple


class Point(typing.NamedTuple):
    x: object
    y: object


class Colour(enum.Enum):
    RED = object()


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Quantity(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


def quantity(values, unit):
    array = np.asarray(values).view(Quantity)
    array.unit = unit
    return array


def sent_and_queued(message, allow_pickle=False):
    header, parts, _ = frames.encode(message, allow_pickle)
    return queued(header, payload_of(parts))


def test_a_dataclass_is_restored_and_not_initialised_again():
    assert register(Sample) is Sample
    got = transfer(Sample(np.arange(3), "a"))
    assert type(got) is Sample
    assert_same(vars(got), {"data": np.arange(3), "label": "a", "count": 1, "extra": "set later"})


def test_frozen_dataclasses_named_tuples_and_enums():
    for cls in (Key, Point, Colour, Access):
        register(cls)
    message = {Key(parts=(1, 2)): Point(np.ones(2), Colour.RED), Colour.RED: Access(3)}
    assert_same(transfer(message), message)
    assert_same(through_serialize(message), message)


def test_array_subclasses_their_slices_and_lists_of_them():
    register(Quantity)
    grid = quantity(np.arange(40_000.0).reshape(200, 200), "m")
    sent = [grid, grid[::2, 1], grid.T, quantity([None], {"si": np.ones(1)}), grid]
    got = transfer(sent)
    assert_same(got, sent)
    assert_same([item.unit for item in got], [item.unit for item in sent])
    assert got[0] is got[-1]
    assert transfer(grid[1:]).unit == "m"


def test_a_masked_array_subclass():
    cls = register(type("Flagged", (np.ma.MaskedArray,), {}))
    sent = cls([1, 2], mask=[0, 1], fill_value=9)
    sent.source = "probe"
    got = transfer(sent)
    assert_same(got, sent)
    assert got.source == "probe"


def test_functions_carry_anything():
    register(
        fractions.Fraction,
        encode=lambda value: np.array(value.as_integer_ratio()),
        decode=lambda pair: fractions.Fraction(*pair.tolist()),
    )
    # Each temporary array would reuse the last one's id, if it were let go.
    sent = [fractions.Fraction(number, 7) for number in range(50)]
    assert_same(transfer(sent), sent)


def test_a_subclass_needs_its_own_registration():
    register(Sample)
    with pytest.raises(SerializationError, match="Child, is not registered"):
        frames.encode(type("Child", (Sample,), {})(1), False)


def test_the_path_goes_through_attributes():
    register(Sample)
    register(Point)
    with pytest.raises(SerializationError, match=r"message\[0\]\.data\.y\[1\]:"):
        frames.encode([Sample(Point(0, [0, len]))], False)


def test_a_failing_or_endless_encoder_is_a_serialization_error():
    register(Sample, encode=lambda _: 1 / 0, decode=Sample)
    with pytest.raises(SerializationError, match=r"message\[0\]: .*ZeroDivision") as caught:
        frames.encode([Sample(1)], False)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    register(Sample, encode=lambda sample: sample, decode=Sample)
    with pytest.raises(SerializationError, match="contains itself"):
        frames.encode(Sample(1), False)


def test_names():
    register(Sample)
    register(Sample)
    with pytest.raises(ValueError, match="'Sample' is already registered"):
        register(Point, name="Sample")
    with pytest.raises(SerializationError):
        frames.encode(Point(1, 2), False)


@pytest.mark.parametrize(
    ("cls", "options", "error"),
    [
        (fractions.Fraction, {}, TypeError),
        (dataclasses.make_dataclass("Listed", ["a"], bases=(list,)), {}, TypeError),
        (Sample, {"encode": str}, TypeError),
        (Sample, {"name": ""}, TypeError),
        (Sample(1), {}, TypeError),
        (dict, {"encode": list, "decode": dict}, ValueError),
    ],
)
def test_bad_registrations(cls, options, error):
    with pytest.raises(error):
        register(cls, **options)


@pytest.mark.parametrize(
    ("cls", "options", "problem"),
    [
        (Key, {}, "no type is registered as 'Sample'"),
        (Key, {"name": "Sample"}, "has the fields"),
        (Key, {"name": "Sample", "encode": str, "decode": str}, "alike on both ends"),
    ],
)
def test_what_the_receiver_cannot_rebuild_fails_only_in_build(cls, options, problem):
    register(Sample)
    header, parts, _ = frames.encode([Sample(np.ones(3))], False)
    registry.BY_NAME.clear()
    register(cls, **options)
    sink = queued(header, payload_of(parts))
    with pytest.raises(SerializationError, match=problem):
        frames.build(sink, False)


def test_a_decoder_that_returns_an_unhashable_key():
    register(Key, encode=lambda _: 0, decode=lambda _: [])
    with pytest.raises(SerializationError, match="hashed"):
        transfer({Key(parts=()): 1})


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_pickle_needs_both_ends():
    with pytest.raises(SerializationError, match="allow_pickle=True"):
        frames.encode(Explosive(), False)
    with pytest.raises(SerializationError, match="allow_pickle=True here too"):
        frames.build(sent_and_queued([Explosive()], True), False)
    assert_same(frames.build(sent_and_queued([np.ones(1)], True), False), [np.ones(1)])


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_pickle_failures_are_serialization_errors():
    with pytest.raises(SerializationError, match=r'message\["f"\]: pickling'):
        frames.encode({"f": lambda: 0}, True)
    with pytest.raises(SerializationError, match="unpickling failed"):
        transfer(Unloadable(), allow_pickle=True)


def test_arrays_in_a_pickle_are_frames_and_keep_the_promises():
    frozen = np.arange(10_000)
    frozen.flags.writeable = False
    sent = [Sample([frozen, frozen[::2], np.zeros(1000, "M8[s]")]), frozen]
    header, buffers = frames.serialize(sent, allow_pickle=True)
    assert len(header) < 1000 and np.shares_memory(np.asarray(buffers[0]), frozen)
    got = transfer(sent, allow_pickle=True)
    assert_same(got[0].data, sent[0].data)
    assert got[0].data[0] is got[1]


def test_a_pandas_frame():
    pandas = pytest.importorskip("pandas")
    sent = pandas.DataFrame({"x": np.arange(50_000.0), "kind": pandas.Categorical(["a"] * 50_000)})
    assert len(frames.serialize(sent, allow_pickle=True)[0]) < 4096
    got = transfer(sent, allow_pickle=True)
    pandas.testing.assert_frame_equal(got, sent)
    got.loc[0, "x"] = 5


def test_a_scipy_sparse_matrix():
    sent = pytest.importorskip("scipy.sparse").csr_matrix(np.eye(300))
    assert len(frames.serialize(sent, allow_pickle=True)[1]) == 3
    got = transfer(sent, allow_pickle=True)
    assert type(got) is type(sent) and (got != sent).nnz == 0


def test_an_enum_that_overrides_name_arrives_as_the_same_member():
    @register
    class Side(enum.Enum):
        LEFT = 1
        RIGHT = 2

        @property
        def name(self):
            return "RIGHT"

    assert transfer(Side.LEFT) is Side.LEFT


def test_a_member_that_an_enum_made_up_is_refused():
    @register
    class Code(enum.IntEnum):
        UNKNOWN = 0

        @classmethod
        def _missing_(cls, value):
            member = int.__new__(cls, value)
            member._name_, member._value_ = "UNKNOWN", value
            return member

    with pytest.raises(SerializationError, match=r"message\[1\].*encode and decode"):
        frames.encode([Code(0), Code(7)], False)


def test_a_decoder_that_raises_fails_only_in_build():
    register(Key, encode=str, decode=lambda _: 1 / 0)
    sink = sent_and_queued(Key(parts=()))
    with pytest.raises(SerializationError, match="ZeroDivisionError"):
        frames.build(sink, False)


def test_functions_that_would_never_run_are_refused():
    with pytest.raises(ValueError, match="already travels"):
        register(collections.OrderedDict, encode=dict, decode=dict)


def test_a_dict_that_makes_up_attributes_is_not_taken_for_an_array():
    class Config(dict):
        def __getattr__(self, name):
            return self.setdefault(name, Config())

    config = Config(rate=1)
    with pytest.raises(SerializationError, match="Config, is not registered"):
        frames.encode(config, False)
    assert config == {"rate": 1}
