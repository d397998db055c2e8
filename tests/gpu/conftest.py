"""One suite, for a real GPU where there is one and for the stand-in elsewhere."""

import math

import pytest

from msgxfer.gpu import outboxes, pinned
from tests.gpu.harness import open_gpu, why_no_real_gpu
from tests.gpu.stand_in import libcuda


@pytest.fixture(scope="session", autouse=True)
def is_real(request):
    reason = why_no_real_gpu()
    if reason is not None and request.config.getoption("--require-gpu"):
        pytest.exit(f"--require-gpu was given, but there is no GPU: {reason}", returncode=1)
    if reason is not None:
        libcuda.bind()
    return reason is None


@pytest.fixture(params=[math.inf, 1], ids=["slow", "prompt"])
def gpu(is_real, request):
    """The stand-in runs twice: too slow for any polling, and then quick enough for all."""
    if is_real and request.param == 1:
        pytest.skip("a real GPU has its own pace, so once is enough")
    if is_real:
        request.node.add_marker("keeps_descriptors")
    with open_gpu(is_real) as gpu:
        if not is_real:
            gpu.machine.polls_until_done = request.param
        yield gpu


@pytest.fixture
def simulated():
    """Always the stand-in, for tests that watch or break what a real GPU doesn't let them."""
    with open_gpu(False) as gpu:
        yield gpu


@pytest.fixture
def two_gpus(gpu):
    if gpu.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs a second GPU")
    return gpu


@pytest.fixture
def torch(gpu, monkeypatch):
    torch = pytest.importorskip("torch")

    if gpu.machine is not None:
        from tests.gpu.stand_in import tensors

        tensors.install(monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture
def small_slots(monkeypatch):
    """So that a few megabytes go round the outbox."""
    monkeypatch.setattr(outboxes, "SLOT_BYTES", 2**20)


@pytest.fixture
def tiny_chunks(monkeypatch):
    """An odd size, so that chunks end in the middle of rows and of items."""
    monkeypatch.setattr(pinned, "CHUNK_BYTES", 1001)
