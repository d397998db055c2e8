"""Stored output must open in every later release."""

import json
import re
from pathlib import Path

import pytest

from msgxfer import frames
from msgxfer.codec.nodes import Tag

from .golden import MESSAGES
from .support import assert_same, queued

STORED = json.loads(Path(__file__).with_name("golden.json").read_text())


def stored(name):
    header, *buffers = map(bytes.fromhex, STORED[name])
    return header, buffers


@pytest.mark.parametrize("name", MESSAGES)
def test_stored_bytes_open(name):
    header, buffers = stored(name)
    assert_same(frames.deserialize(header, buffers), MESSAGES[name])
    assert_same(queued(header, b"".join(buffers)).build(False), MESSAGES[name])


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


def test_the_manual_lists_every_tag():
    page = (Path(__file__).parents[2] / "docs" / "header-format.md").read_text()
    rows = re.findall(r"^\| (\d+) \| `([A-Z_]+)`", page, re.MULTILINE)
    assert {name: int(code) for code, name in rows} == {tag.name: tag.value for tag in Tag}
