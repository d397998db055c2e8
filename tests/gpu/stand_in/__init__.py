"""A stand-in for CuPy and a GPU that is as unforgiving as CUDA allows.

machine   memory and streams, and the mistakes that they notice
cuda      `cupy.cuda`
arrays    `cupy` itself
tensors   makes PyTorch's CPU build put tensors on the machine
"""

import contextlib
import sys
import threading

import pytest

from msgxfer.gpu import copies, dlpack, pinned, workers
from tests.gpu.stand_in import arrays, machine


@contextlib.contextmanager
def installed(devices=2):
    """Be `cupy` for a while, on a new machine. Fails on leaving if the machine saw a mistake."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "current", machine.Machine(devices))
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
        machine.current.check()


def _wait_for_workers():
    # Twice, since a gate that opens hands copies to another worker.
    for _ in range(2):
        for key in list(workers._queues):
            idle = threading.Event()
            workers.submit(key, idle.set)
            assert idle.wait(20), "a worker thread is stuck"
