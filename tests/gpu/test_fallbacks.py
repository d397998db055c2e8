"""Whatever goes wrong with the GPU channel, the message goes through the host and says why."""

import json
import logging
import os
import sys

import numpy as np
import pytest

import msgxfer
from msgxfer.gpu import mappings
from msgxfer.transports.shm import doorbell
from msgxfer.transports.shm.gpu import sending
from tests.gpu.harness import carried, exchange, open_gpu
from tests.gpu.stand_in.machine import CopyFailed
from tests.gpu.test_example import USE_STAND_IN
from tests.support import commands
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import start, until

pytestmark = pytest.mark.usefixtures("small_slots")
on_shm = only("shm")
SIZE = 5 * MiB + 3


async def arrives_and_says(gpu, pair, reason, **options):
    got = await exchange(pair, gpu.upload(pattern(SIZE)), pair[1].recv(**options))
    assert_same(gpu.peek(got), pattern(SIZE))
    assert all(reason in ep.stats.fallbacks["gpu"] for ep in pair), pair[0].stats


@on_shm
@pytest.mark.parametrize(
    ("call", "successes"),
    [
        ("cuMemGetAllocationGranularity", 0),
        ("cuMemCreate", 0),
        ("cuMemExportToShareableHandle", 0),
        ("cuMemImportFromShareableHandle", 0),
        *[
            (call, side)
            for call in ("cuMemAddressReserve", "cuMemMap", "cuMemSetAccess", "cuDeviceGetUuid")
            for side in (0, 1)
        ],
    ],
)
async def test_each_call_that_sets_it_up_may_fail(
    simulated, pair, caplog, monkeypatch, call, successes
):
    gpu = simulated
    monkeypatch.setattr(mappings, "IDLE_SECONDS", 0.05)
    gpu.machine.fails_after[call] = successes
    for _ in range(2):
        await arrives_and_says(gpu, pair, f"{call} gave CUDA_ERROR_UNKNOWN")
    assert gpu.machine.calls[call] == successes + 1, "it shouldn't be tried for every message"
    assert carried(*pair) == 0
    assert [call in each.message for each in caplog.records] == [True] * 2
    assert {each.levelno for each in caplog.records} == {logging.WARNING}
    await until(lambda: not (gpu.machine.handles or gpu.machine.shared_bytes()))


@on_shm
@pytest.mark.parametrize("failing", range(16))
async def test_any_one_copy_may_fail(simulated, pair, monkeypatch, failing):
    """Four are the test pattern's, and six on each side are the message's."""
    gpu, copy = simulated, simulated.machine.copy

    def fail_once(*arguments):
        if gpu.machine.calls["cuMemcpyAsync"] == failing + 1:
            raise CopyFailed
        copy(*arguments)

    monkeypatch.setattr(gpu.machine, "copy", fail_once)
    await arrives_and_says(gpu, pair, "cuMemcpyAsync gave")
    assert carried(*pair) < SIZE


@on_shm
async def test_memory_that_is_not_the_senders_fails_the_test_pattern(simulated, pair):
    simulated.machine.maps_wrong_memory = True
    await arrives_and_says(simulated, pair, "test pattern")


@on_shm
async def test_it_is_tried_again_once_the_gpu_has_room(simulated, pair, monkeypatch):
    gpu = simulated
    monkeypatch.setattr(sending, "PAUSE_SECONDS", 0.0)
    with gpu.memory_limit(SIZE):
        await arrives_and_says(gpu, pair, "CUDA_ERROR_OUT_OF_MEMORY")
    await exchange(pair, gpu.upload(pattern(SIZE)), pair[1].recv())
    assert carried(*pair) == SIZE
    assert all("OUT_OF_MEMORY" in ep.stats.fallbacks["gpu"] for ep in pair)


@on_shm
async def test_small_arrays_between_host_arrays_say_why(simulated, pair, caplog):
    gpu, hosts = simulated, [pattern(5000), pattern(6000), pattern(SIZE)]
    message = [gpu.upload(hosts[0]), hosts[1], gpu.upload(hosts[2])]
    with caplog.at_level(logging.DEBUG, "msgxfer"):
        got = await exchange(pair, message, pair[1].recv())
    assert_same([gpu.peek(got[0]), got[1], gpu.peek(got[2])], hosts)
    assert carried(*pair) == SIZE
    assert "less than 256 KiB" in pair[0].stats.fallbacks["gpu"]
    assert "less than 256 KiB" in caplog.text


@on_shm
async def test_two_gpus_without_peer_access(simulated, pair):
    simulated.machine.has_peer_access = False
    await arrives_and_says(simulated, pair, "no peer access", device="cuda:1")


@on_shm
async def test_another_user_is_never_given_the_outbox(simulated, pair, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: doorbell._UNMAPPED_USER - 1)
    got = await exchange(pair, simulated.upload(pattern(SIZE)), pair[1].recv())
    assert_same(simulated.peek(got), pattern(SIZE))
    assert "different users" in pair[0].stats.fallbacks["gpu"] and not mappings.kept


async def receive_seeing(ep, parent, visible):
    with open_gpu(False, len(visible)) as gpu:
        gpu.machine.visible = visible
        receiving = await start(ep.recv())
        parent.tell()
        try:
            host = gpu.peek(await receiving)
        except msgxfer.DeviceError:
            host = await ep.recv(device="cpu")
        return host, gpu.machine.contexts


@on_shm
@pytest.mark.parametrize(
    ("visible", "reason"), [([1, 0], None), ([1], "can't see"), ([], "no receive was waiting")]
)
async def test_the_receiver_sees_other_gpus(simulated, link, visible, reason):
    ep, child = await link.peer(receive_seeing, visible)
    await child.hear()
    await ep.send(simulated.upload(pattern(SIZE)))
    host, contexts = await child.hear()
    assert_same(host, pattern(SIZE))
    assert contexts == ({0} if visible else set())
    assert reason in ep.stats.fallbacks["gpu"] if reason else carried(ep) == SIZE


async def receive_on_the_host(ep, parent):
    return await ep.recv(device="cpu"), "cuda.bindings.driver" in sys.modules


@on_shm
async def test_a_receiver_that_wants_it_on_the_host_loads_nothing_of_cuda(gpu, link):
    ep, child = await link.peer(receive_on_the_host)
    await ep.send(gpu.upload(pattern(SIZE)))
    assert_same(await child.hear(), (pattern(SIZE), False))


@pytest.mark.parametrize("failing", [None, "cuMemCreate"])
def test_info_tries_it(tmp_path, failing):
    first = USE_STAND_IN + f"stand_in.machine.current.fails_after[{failing!r}] = 0\n"
    first += "import sys; sys.modules.update(torch=None, ucxx=None)"
    env = commands.starting_with(tmp_path, first) | {"CUDA_VISIBLE_DEVICES": ""}
    report = json.loads(commands.output_of(commands.run("-m", "msgxfer", "info", "--json", **env)))
    outcome = report["channels"]["gpu"]
    assert outcome["works"] == (failing is None) and (failing or "") in outcome["detail"]


def in_a_forked_child(function):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, str(function()).encode())
        except Exception as error:
            os.write(writing, repr(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_works_before_cuda_is_used_and_is_named_after(simulated):
    stored = msgxfer.serialize(np.arange(3))

    def upload():
        return msgxfer.deserialize(*stored, device="cuda").shape

    assert in_a_forked_child(upload) == "(3,)"
    upload()
    assert "DeviceError" in (complaint := in_a_forked_child(upload)) and "forked" in complaint
