"""The stand-in has the real libraries' names and signatures, and notices what it should."""

import contextlib
import ctypes
import importlib
import inspect
import re
import sys

import numpy as np
import pytest

from tests.gpu import stand_in
from tests.gpu.harness import open_gpu
from tests.gpu.stand_in import arrays, libcuda
from tests.gpu.stand_in.machine import POISON
from tests.support import commands


def parameters(function):
    """Names and defaults. Cython's functions have them only in their docstring's first line."""
    if function.__name__ == "ndarray" and hasattr(function, "_init"):
        function = function._init
    try:
        listed = str(inspect.signature(function))[1:-1]
    except ValueError:
        listed = re.search(r"\((.*)\)", function.__doc__.splitlines()[0])[1]
    listed = listed.replace("<class 'float'>", "float")
    # Drops C types, as in "size_t size".
    return [name for part in listed.split(",") if part and (name := part.split()[-1]) != "self"]


def public_members(owner):
    for name, value in vars(owner).items():
        is_protocol = name in ("__cuda_array_interface__", "__dlpack__", "__dlpack_device__")
        if (is_protocol or not name.startswith("_")) and name not in ("np", "math"):
            yield name, getattr(owner, name) if isinstance(value, staticmethod) else value


def compare(fake, real, path):
    """Yield the path of everything that was compared."""
    yield path
    is_namespace = inspect.ismodule(real)
    if isinstance(fake, int):
        assert fake == real, path
    elif inspect.isclass(fake) and issubclass(fake, Exception):
        assert issubclass(real, fake.__base__), path
    elif isinstance(fake, property):
        assert inspect.isdatadescriptor(real), path
    elif callable(fake) and not is_namespace:
        ours = parameters(fake)
        assert ours == parameters(real)[: len(ours) or None], path
    if is_namespace or inspect.isclass(fake):
        for name, member in public_members(fake):
            yield from compare(member, getattr(real, name), f"{path}.{name}")


def test_names_and_signatures_are_cupys():
    compared = set(compare(arrays, importlib.import_module("cupy"), "cupy"))
    assert {"cupy.cuda.runtime.memcpyAsync", "cupy.cuda.Event.done", "cupy.ndarray"} <= compared


def test_array_attributes_are_cupys():
    """CuPy can describe memory that it doesn't own without a GPU."""

    def describe(cupy, *layout):
        pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 64, None, 1), 32)
        array = cupy.ndarray((3, 2), "f4", pointer, *layout)
        data = array.data
        return array.shape, array.strides, array.dtype, array.nbytes, data.ptr, data.device_id

    for layout in [(), (None, "F"), ((-16, 4),)]:
        assert describe(arrays, *layout) == describe(importlib.import_module("cupy"), *layout)


def test_names_and_signatures_are_pytorchs():
    torch = pytest.importorskip("torch")

    from tests.gpu.stand_in import tensors

    for name in tensors.CUDA_NAMES:
        ours, real = (inspect.signature(getattr(c, name)) for c in (tensors.Cuda(), torch.cuda))
        assert list(ours.parameters) == list(real.parameters)[: len(ours.parameters)], name
    assert hasattr(torch.Stream, "device_index")
    assert "self.cuda_stream" in inspect.getsource(torch.cuda.Stream)


def test_work_is_deferred_until_it_is_waited_for(simulated):
    gpu = simulated
    array, stream = gpu.upload(np.zeros(4)), gpu.stream()
    with stream:
        array += 1
    assert not stream.record().done
    assert not gpu.peek(array).any()
    stream.synchronize()
    assert gpu.peek(array).all()


def test_a_buffer_that_is_reused_early_spoils_its_copy(simulated):
    gpu, cuda = simulated, simulated.cupy.cuda
    array, stream = gpu.upload(np.zeros(4, np.uint8)), gpu.stream()
    buffer = np.frombuffer(cuda.alloc_pinned_memory(4), np.uint8)
    buffer[:] = 1
    cuda.runtime.memcpyAsync(array.data.ptr, buffer.ctypes.data, 4, 4, stream.ptr)
    buffer[:] = 2
    stream.synchronize()
    assert gpu.peek(array).tolist() == [2] * 4


def test_the_host_cannot_reach_device_memory():
    with pytest.raises(AssertionError, match="host wrote"), open_gpu(False) as gpu:
        array = gpu.upload(np.zeros(4, np.uint8))
        for read in [np.asarray, memoryview]:
            with pytest.raises(TypeError):
                read(array)
        assert array._decoy().tolist() == [POISON] * 4
        array._decoy()[0] = 0


def test_memory_that_is_freed_under_another_stream_is_noticed():
    with pytest.raises(AssertionError, match="freed"), open_gpu(False) as gpu:
        array, stream = gpu.upload(np.zeros(4)), gpu.stream()
        with stream:
            array += 1
        del array
        with contextlib.suppress(AssertionError):
            stream.synchronize()


def test_it_leaves_no_trace():
    before = sys.modules.get("cupy")
    with stand_in.installed():
        assert importlib.import_module("cupy") is arrays
        assert not {"cupy.cuda", "cupyx"} & set(sys.modules)
    assert sys.modules.get("cupy") is before


def test_require_gpu_fails_without_one():
    test = f"{__file__}::test_it_leaves_no_trace"
    done = commands.run("-m", "pytest", test, "--require-gpu", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "there is no GPU" in done.stdout + done.stderr


def test_the_stand_in_is_found_by_the_drivers_own_name(simulated):
    version = ctypes.c_int()
    assert ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0
    assert version.value == libcuda.VERSION
