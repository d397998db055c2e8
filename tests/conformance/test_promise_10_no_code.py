"""Unless both ends allow pickle, received bytes run no code but registered decoders."""

import os
import sys

import pytest

import msgxfer
from tests.support.data import assert_same, pattern


class Tripwire:
    """Unpickling one makes a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("allows", ["neither", "client", "server"])
async def test_pickle_needs_both_ends(link, tmp_path, allows):
    ends = await link.pair(**{} if allows == "neither" else {allows: {"allow_pickle": True}})
    for sender, receiver in [ends, ends[::-1]]:
        with pytest.raises(msgxfer.SerializationError, match="allow_pickle"):
            await sender.send([Tripwire(tmp_path / "ran")])
            await receiver.recv()
        await sender.send("next")
        assert await receiver.recv() == "next"
    assert not (tmp_path / "ran").exists()


async def test_pickle_works_when_both_ends_allow_it(link, tmp_path):
    sender, receiver = await link.pair(allow_pickle=True)
    await sender.send([Tripwire(tmp_path / "ran"), range(3), pattern(100)])
    assert_same(await receiver.recv(), [None, range(3), pattern(100)])
    assert (tmp_path / "ran").exists()


def test_deserialize_needs_its_own_permission(tmp_path):
    header, frames = msgxfer.serialize(Tripwire(tmp_path / "ran"), allow_pickle=True)
    with pytest.raises(msgxfer.SerializationError, match="allow_pickle"):
        msgxfer.deserialize(header, frames)
    assert not (tmp_path / "ran").exists()
    msgxfer.deserialize(header, frames, allow_pickle=True)
    assert (tmp_path / "ran").exists()


async def send_a_type_named_after_a_module(ep, parent):
    bait = type("Bait", (), {"__module__": "importable_bait"})
    msgxfer.register(bait, name="importable_bait.Bait", encode=lambda _: 1, decode=lambda _: bait())
    await ep.send(bait(), "t")
    await ep.send("next", "t")


async def test_a_type_that_isnt_registered_here_is_not_imported(link, tmp_path, monkeypatch):
    (tmp_path / "importable_bait.py").write_text("class Bait: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    ep, _ = await link.peer(send_a_type_named_after_a_module)
    with pytest.raises(msgxfer.SerializationError, match=r"importable_bait\.Bait") as caught:
        await ep.recv("t")
    assert caught.value.tag == "t"
    assert "importable_bait" not in sys.modules
    assert await ep.recv("t") == "next"
