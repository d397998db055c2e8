"""The codec behind real endpoints, and the examples that show it."""

import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import msgxfer

from .golden import MESSAGES
from .support import assert_same

ROOT = Path(__file__).parents[2]

ECHO_SERVER = """
import asyncio, sys
import msgxfer
import tests.codec.golden

async def main():
    async with msgxfer.listen(sys.argv[1]) as listener:
        print(listener.address, flush=True)
        endpoint = await listener.accept()
    while True:
        try:
            await endpoint.send(await endpoint.recv())
        except msgxfer.SerializationError as error:
            await endpoint.send(str(error))
        except msgxfer.EndpointClosed:
            return await endpoint.close()

asyncio.run(main())
"""


@msgxfer.register
class OnlyHere(typing.NamedTuple):
    data: np.ndarray


@pytest.fixture(params=["127.0.0.1:0", "tcp://127.0.0.1:0"])
def echo_address(request):
    command = [sys.executable, "-c", ECHO_SERVER, request.param]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.kill()


async def test_messages_come_back_from_another_process(echo_address):
    grid = np.arange(3e6).reshape(1500, 2000)
    large = [grid[::-1, ::2], b"b" * 10**6, [grid.T, bytearray(10**5), "é" * 10**5, np.ones(2)]]
    many = [np.full(3, number) for number in range(5000)]
    async with msgxfer.connect(echo_address) as endpoint:
        for message in (*MESSAGES.values(), *large, many):
            await endpoint.send(message)
            assert_same(await endpoint.recv(), message)


async def test_errors_cost_no_other_message(echo_address):
    grid = np.zeros((100_000, 3))
    async with msgxfer.connect(echo_address) as endpoint:
        await endpoint.send(OnlyHere(np.ones(100_000)))
        assert "no type is registered as 'OnlyHere'" in await endpoint.recv()
        await endpoint.send(np.ones(100_000))
        with pytest.raises(msgxfer.BufferMismatch):
            await endpoint.recv_into(grid[0])
        await endpoint.recv_into(grid[:, 1])
    assert grid.sum(axis=0).tolist() == [0, 100_000, 0]


async def test_a_tensor_comes_back(echo_address):
    torch = pytest.importorskip("torch")
    sent = torch.rand(300, 400).bfloat16()[:, ::2]
    async with msgxfer.connect(echo_address) as endpoint:
        await endpoint.send(sent)
        assert (await endpoint.probe()).dtype is torch.bfloat16
        assert torch.equal(await endpoint.recv(), sent)


@pytest.mark.parametrize("name", ["halo_exchange", "parameter_server"])
def test_example(name):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    assert " match " in result.stdout
