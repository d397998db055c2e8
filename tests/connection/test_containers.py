"""`shm:///path` between containers that share a folder and no namespace."""

import os
import tempfile
from pathlib import Path

import pytest

import msgxfer
from tests.connection.test_shm_path import shared
from tests.support import blocking
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import one_loop, only
from tests.support.namespaces import container, launched
from tests.transports.loans.test_loans import LARGE, LOG, lend_early_and_log

pytestmark = one_loop

NAMESPACES = ("net", "mnt", "pid", "user", "ipc")
CAN_LEND = len(os.sched_getaffinity(0)) > 1


async def exchange(ep, leads):
    for sends in (leads, not leads):
        if sends:
            await ep.send(pattern(MiB))
            await ep.send(pattern(LARGE))
            await ep.send(shared(2 * MiB), move=True)
        else:
            for nbytes in (MiB, LARGE, 2 * MiB):
                assert_same(await ep.recv(), pattern(nbytes))


async def meet(parent, is_blocking, address, listens):
    api = blocking if is_blocking else msgxfer
    lend_early_and_log()
    if listens:
        async with await api.listen(address, token="secret") as listener:
            ep = await listener.accept()
    else:
        ep = await api.connect(address, token="secret", retry_for=30)
    await exchange(ep, listens)
    await ep.close()
    return {
        "transport": ep.transport,
        "moved": ep.stats.bytes_by_channel["moved"],
        "lent": LOG.nbytes["took", address],
        "namespaces": {os.readlink(f"/proc/self/ns/{name}") for name in NAMESPACES},
    }


@pytest.fixture
def folders(transport_directory):
    with tempfile.TemporaryDirectory(dir=transport_directory) as root:
        paths = [Path(root, name) for name in ("volume", "here", "there")]
        for path in paths:
            path.mkdir()
        yield paths


@pytest.mark.parametrize("is_blocking", [False, True], ids=["async", "sync"])
async def test_arrays_are_copied_lent_and_moved(folders, is_blocking):
    volume, here, there = folders
    with (
        launched(container(volume, here), meet, is_blocking, f"shm://{here}/s", True) as first,
        launched(container(volume, there), meet, is_blocking, f"shm://{there}/s", False) as second,
    ):
        reports = [await first.hear(), await second.hear()]
    assert reports[0]["namespaces"].isdisjoint(reports[1]["namespaces"])
    for report in reports:
        assert (report["transport"], report["moved"]) == ("shm", 4 * MiB)
        assert (report["lent"] > 0.9 * LARGE) == CAN_LEND


async def wait_for_ever(parent, address):
    async with msgxfer.connect(address) as ep:
        await ep.recv()


@only("shm-path")
async def test_the_death_of_a_container_is_noticed(link, folders):
    volume, here, _ = folders
    async with msgxfer.listen(f"shm://{volume}/s") as listener:
        with launched(container(volume, here), wait_for_ever, f"shm://{here}/s"):
            ep = await link.accept(listener)
        with pytest.raises(msgxfer.ConnectionLost):
            await ep.recv()


@pytest.mark.skipif(not CAN_LEND, reason="a loan needs two cores")
async def test_users_that_a_namespace_cant_tell_apart_are_lent_nothing(folders):
    """Without a map, a process and every peer of its show as the same overflow user."""
    address, unmapped = f"shm://{folders[0]}/s", ["unshare", "--user"]
    with (
        launched(unmapped, meet, False, address, True) as first,
        launched(unmapped, meet, False, address, False) as second,
    ):
        reports = [await first.hear(), await second.hear()]
    assert [(each["transport"], each["lent"]) for each in reports] == [("shm", 0)] * 2
