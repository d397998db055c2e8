"""Stored output must open in every later release."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from msgxfer.codec.nodes import Marker
from tests.support import frames

from .golden import MESSAGES, STORED
from .support import assert_same, queued

ROOT = Path(__file__).parents[2]


def stored(name):
    header, *buffers = map(bytes.fromhex, STORED[name])
    return header, buffers


@pytest.mark.parametrize("name", MESSAGES)
def test_stored_bytes_open(name):
    header, buffers = stored(name)
    assert_same(frames.deserialize(header, buffers), MESSAGES[name])
    assert_same(frames.build(queued(header, b"".join(buffers)), False), MESSAGES[name])


@pytest.mark.parametrize("name", MESSAGES)
def test_the_same_bytes_are_written(name):
    assert frames.serialize(MESSAGES[name]) == stored(name)


def test_a_stored_tensor_opens():
    torch = pytest.importorskip("torch")
    tensor = frames.deserialize(*stored("tensor"))
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1, 2])


def test_a_stored_string_frame_opens():
    assert frames.deserialize(*stored("text")) == ["é"]


def test_a_stored_pickle_opens():
    got = frames.deserialize(*stored("pickle"), allow_pickle=True)
    assert got.stop.tolist() == [1, 2]


def test_msgpack_without_its_extension_reads_and_writes_the_same():
    check = (
        "from tests.codec import test_golden as t\n"
        "for name in t.MESSAGES:\n"
        "    t.test_stored_bytes_open(name), t.test_the_same_bytes_are_written(name)"
    )
    environment = os.environ | {"MSGPACK_PUREPYTHON": "1"}
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, env=environment, check=True)


def test_the_manual_lists_every_marker():
    page = (ROOT / "docs" / "wire-format.md").read_text()
    rows = re.findall(r"^\| (\d+) \| `([A-Z_]+)`", page, re.MULTILINE)
    assert {name: int(code) for code, name in rows} == {tag.name: tag.value for tag in Marker}
