"""Headers that are damaged, or that come from a machine with more installed than this one."""

import contextlib
import json
import random
import subprocess
import sys
import tracemalloc

import msgpack
import numpy as np
import pytest

from msgxfer.codec.nodes import Marker
from msgxfer.errors import ProtocolError, SerializationError
from tests.support import frames

from .golden import MESSAGES, STORED
from .support import bare_header, payload_of, queued, single_header, tagged

FORM = ["numpy", "<f8", "C", "cpu"]
FIRST_FRAME = msgpack.ExtType(0, b"\0")


def objects(*items):
    return tagged(Marker.OBJECT_ARRAY, "|O", [len(items)], "C", False, items)


def tree_header(forms=(FORM,), number=0, size=8, shapes=((1,),), structure=None):
    table = [number.to_bytes(4, "little"), size.to_bytes(8, "little")]
    return msgpack.packb([1, 1, forms, *table, shapes, structure])


def record(*fields, itemsize=8):
    return msgpack.packb(
        {"fields": fields, "itemsize": itemsize, "aligned": False, "record": False}
    )


BROKEN_ENVELOPES = [
    *(b"", b"\x95", b"GET / HTTP/1.1\r\n", msgpack.packb({"a": 1}), bare_header(1) + b"\0"),
    b"\x93\x01\x02" + b"\xdd\x00\x01\x00\x00" * 900 + bytes(70_000),
    b"\x95\x01\x00" + b"\xdd\xff\xff\xff\xff",
    *(single_header("<f8", shape, 8) for shape in ([2], [-1, -1], [True], [1.0], 1, [1] * 65)),
    *(single_header("<f8", [1], nbytes) for nbytes in (-8, 8.0, None, 2**63)),
    single_header("<f8", [0, 2**62, 2**62], 0),
    single_header("<f8", [1], 8, order="K"),
    single_header(["<f8"], [1], 8),
    single_header("<f8", [1], 8, device="x" * 1000),
    *(tree_header(forms) for forms in ([], FORM, [[FORM]], [FORM, 1], 7, [[[]] * 500_000])),
    tree_header(number=1),
    tree_header(size=2**63),
]


@pytest.mark.parametrize("header", BROKEN_ENVELOPES, ids=range(len(BROKEN_ENVELOPES)))
def test_read_plan_refuses_cheaply(header):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            frames.read_plan(header)
        assert tracemalloc.get_traced_memory()[1] < 2**18 + 12 * len(header)
    finally:
        tracemalloc.stop()


def test_a_later_format_says_to_upgrade():
    for start in ([2, 0], [1, 9]):
        with pytest.raises(ProtocolError, match="Upgrade"):
            frames.read_plan(msgpack.packb([*start, None]))


OBJECT_OVER_INTEGER = record(["o", "|O", 0], ["n", "<i8", 0])
BROKEN_CONTENTS = [
    single_header("|O", [1], 8),
    single_header(record(["a", "|O", 0]), [1], 8),
    single_header(record(["a", "<f8", 4]), [1], 8),
    single_header(record(["a", "<f8", 2**31 - 4]), [1], 8),
    single_header(msgpack.packb({"base": "<f4", "shape": [2]}), [1], 8),
    single_header("|S4", [3], 8),
    single_header(f"<U{2**30 + 2}", [1], 8),
    tree_header(
        [["inner", "<i8", "C", "cpu"]],
        structure=tagged(
            Marker.OBJECT_RECORDS,
            OBJECT_OVER_INTEGER,
            [1],
            "C",
            False,
            [objects(None), FIRST_FRAME],
        ),
    ),
    *(tree_header(shapes=shapes) for shapes in ([[2]], [[0]], [], [1], [[1], [1]], [["1"]])),
    tree_header([["str", "|u1", "C", "cpu"]]),
    tree_header(structure=msgpack.ExtType(0, b"\x01")),
    bare_header(msgpack.ExtType(1, b"\x00")),
    bare_header(msgpack.Timestamp(0)),
    bare_header(tagged(Marker.TUPLE)[0]),
    bare_header([0, *tagged(Marker.TUPLE)]),
    bare_header(tagged(Marker.DATE, 2020, 13, 1)),
    bare_header(tagged(Marker.INTEGER, [1])),
    bare_header(tagged(Marker.SCALAR, "|O", bytes(8))),
    bare_header(tagged(Marker.OBJECT_ARRAY, "|O", [2**40], "C", False, [])),
    bare_header(tagged(Marker.OBJECT_RECORDS, record(["a", "|O", 0]), [2**40], "C", False, [1])),
]


@pytest.mark.parametrize("header", BROKEN_CONTENTS, ids=range(len(BROKEN_CONTENTS)))
def test_build_refuses(header):
    sink = queued(header, b"\xff" * frames.read_plan(header).nbytes)
    with pytest.raises(ProtocolError):
        frames.build(sink, False)


@pytest.mark.parametrize(
    "header",
    [
        single_header("<f8", [1], 8, library="future"),
        single_header("<decimal64", [1], 8),
        single_header("<float9_future", [1], 8),
        single_header("<M8[0s]", [1], 8),
        bare_header(tagged(99, 1)),
        bare_header(tagged(Marker.ZONE, "../../etc/passwd")),
        bare_header(tagged(Marker.ZONE, "Nowhere/Town")),
    ],
    ids=range(7),
)
def test_the_unknown_fails_only_its_own_message(header):
    plan = frames.read_plan(header)
    shape, dtype, _ = plan.describe()
    assert dtype is not None or shape is None
    sink = queued(header, bytes(plan.nbytes))
    with pytest.raises(SerializationError, match="can't rebuild"):
        frames.build(sink, False)


def test_a_chain_of_object_arrays_too_long_to_free_is_refused():
    chain = [objects(None), *(objects(msgpack.ExtType(1, n.to_bytes(3))) for n in range(50_000))]
    with pytest.raises(SerializationError, match="deep"):
        frames.build(queued(bare_header(chain)), False)


def test_a_short_message_cannot_ask_for_much_memory():
    copies = [tagged(Marker.INTEGER, FIRST_FRAME)] * 1000
    header = tree_header([["bytes", "|u1", "C", "cpu"]], 0, 2**16, [[2**16]], copies)
    with pytest.raises(SerializationError, match="copied from one frame"):
        frames.build(queued(header, bytes(2**16)), False)
    padded = record(["o", "|O", 0], itemsize=2**30)
    header = bare_header(tagged(Marker.OBJECT_RECORDS, padded, [1], "C", False, [objects(None)]))
    with pytest.raises(SerializationError, match="padding"):
        frames.build(queued(header), False)


@pytest.mark.parametrize("name", MESSAGES)
def test_damage_raises_only_the_named_errors(name):
    header, parts, _ = frames.encode(MESSAGES[name], False)
    payload, rng = payload_of(parts), random.Random(name)
    for length in range(len(header)):
        with pytest.raises(ProtocolError):
            frames.read_plan(header[:length])
    for _ in range(1500):
        damaged = bytearray(header)
        for _ in range(rng.choice([1, 1, 2, 3])):
            damaged[rng.randrange(len(header))] = rng.choice(
                [rng.randrange(256), rng.randrange(24)]
            )
        try:
            plan = frames.read_plan(bytes(damaged))
        except ProtocolError:
            continue
        if plan.nbytes <= len(payload):
            sink = queued(bytes(damaged), payload[: plan.nbytes])
            with contextlib.suppress(ProtocolError, SerializationError):
                frames.build(sink, False)


MISSING_PACKAGES = """
import sys
from tests.support import frames
from msgxfer.errors import SerializationError

optional = {"torch", "ml_dtypes", "cupy"}
for package, header in zip(["torch", "ml_dtypes"], sys.argv[1:]):
    sink = frames.read_plan(bytes.fromhex(header)).new_sink(None)
    assert not any(sys.modules.get(name) for name in optional)
    sys.modules[package] = None
    try:
        frames.build(sink, False)
    except SerializationError as error:
        print(error)
"""


def test_optional_packages_are_imported_only_to_build():
    headers = [single_header("<f4", [0], 0, "torch"), single_header("<bfloat16", [0], 0)]
    command = [sys.executable, "-c", MISSING_PACKAGES, *(header.hex() for header in headers)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Install torch" in output and "Install ml_dtypes" in output


NEW_MODULES = """
import contextlib, json, sys
import msgxfer

stored = json.load(sys.stdin)
before = set(sys.modules)
for header, *frames in stored.values():
    with contextlib.suppress(msgxfer.SerializationError):
        msgxfer.deserialize(bytes.fromhex(header), map(bytes.fromhex, frames))
print(sorted(set(sys.modules) - before))
"""


def test_other_messages_import_nothing_else():
    stored = {name: parts for name, parts in STORED.items() if name != "tensor"}
    for key in ("Europe/Paris", "Nowhere/Town"):
        stored[key] = [bare_header(tagged(Marker.ZONE, key)).hex()]
    command = [sys.executable, "-c", NEW_MODULES]
    imported = subprocess.check_output(command, input=json.dumps(stored), text=True)
    assert imported == "['tzdata']\n"  # To look for the zone that the system lacks.


def test_the_caches_are_bounded():
    def read(numbers):
        for number in numbers:
            frames.read_plan(single_header(f"|S{number}", [0], 0))
            frames.read_plan(frames.encode([np.empty((number, 0))], False)[0])
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert read(range(1, 5000)) < 2**20
    finally:
        tracemalloc.stop()
