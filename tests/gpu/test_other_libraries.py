"""Real Numba and JAX arrays, which need a real GPU."""

import numpy as np
import pytest

import msgxfer
from tests.support.data import assert_same
from tests.support.fixtures import only

pytestmark = [only("tcp"), pytest.mark.filterwarnings("default")]

ITEMS = 2**22


@pytest.fixture
def card(gpu):
    if gpu.machine is not None:
        pytest.skip("needs a real GPU")


@pytest.fixture
def numba_cuda(card):
    cuda = pytest.importorskip("numba.cuda")
    if not cuda.is_available():
        pytest.skip("Numba can't use this GPU")
    return cuda


@pytest.fixture
def jnp(card, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("JAX can't use this GPU")
    return pytest.importorskip("jax.numpy")


async def test_a_numba_array_is_sent_and_filled_behind_its_kernel(numba_cuda, pair):
    cuda = numba_cuda

    @cuda.jit
    def count_slowly(array, steps):
        index = cuda.grid(1)
        for _ in range(steps):
            cuda.atomic.add(array, index, 1)

    array = cuda.to_device(np.zeros(ITEMS, np.int32))
    count_slowly[ITEMS // 256, 256](array, 2000)
    await pair[0].send(array)
    assert_same(await pair[1].recv(device="cpu"), np.full(ITEMS, 2000, np.int32))
    await pair[0].send(np.arange(ITEMS, dtype=np.int32))
    count_slowly[ITEMS // 256, 256](array, 2000)
    await pair[1].recv_into(array)
    assert_same(array.copy_to_host(), np.arange(ITEMS, dtype=np.int32))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_a_jax_array_is_sent_and_never_written(jnp, pair, dtype):
    array = (jnp.arange(ITEMS) % 100).astype(dtype)
    await pair[0].send(array + 1)
    with pytest.raises(msgxfer.BufferMismatch, match="read-only"):
        await pair[1].recv_into(array)
    assert_same(await pair[1].recv(device="cpu"), np.array(array + 1))
