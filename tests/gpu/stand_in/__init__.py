"""A stand-in for a GPU, its driver and CuPy that is as unforgiving as CUDA allows.

machine   memory and streams, and the mistakes that they notice
libcuda   the driver, under the real cuda-bindings
cuda      `cupy.cuda`
arrays    `cupy` itself
tensors   makes PyTorch's CPU build put tensors on the machine
"""

import contextlib
import sys
import threading

import pytest

from msgxfer.gpu import copies, dlpack, driver, mappings, pinned, workers
from tests.gpu.stand_in import arrays, libcuda, machine


@contextlib.contextmanager
def installed(devices=2):
    """Be the driver and `cupy` for a while. Fails on leaving if the machine saw a mistake."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "current", machine.Machine(devices))
        libcuda.bind()
        assert libcuda.is_bound(), "cuda-bindings has loaded NVIDIA's driver already"
        driver.forget()
        # Some of the real modules load lazily, and would do so against the stand-in.
        for name in [name for name in sys.modules if name.partition(".")[0] in ("cupy", "cupyx")]:
            patch.delitem(sys.modules, name)
        patch.setitem(sys.modules, "cupy", arrays)
        patch.setattr(pinned, "pool", pinned.Pool())
        copies.copiers.clear()
        try:
            yield machine.current
        finally:
            machine.current.release_all()
            _wait_for_workers()
            dlpack.end_message()
            copies.copiers.clear()
            machine.current.fails_after.clear()
            unmap_all()
            driver.forget()
        machine.current.check()


def unmap_all():
    with mappings._lock:
        kept = list(mappings.kept.values())
        mappings.kept.clear()
    for mapping in kept:
        workers.submit(None, mapping.close)
    _wait_for_workers()


def _wait_for_workers():
    # Twice, since a gate that opens hands copies to another worker.
    for _ in range(2):
        for key in list(workers._queues):
            idle = threading.Event()
            workers.submit(key, idle.set)
            assert idle.wait(20), "a worker thread is stuck"
