"""A libcuda over the machine, which the real cuda-bindings calls as it would NVIDIA's.

The signatures and structures are those of `cuda.h`. Memory from `cuMemCreate` is a memfd, so real
processes share it by its descriptor.
"""

import ctypes
import functools
import glob
import importlib
import math
import mmap
import os
import subprocess
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from tests.gpu.stand_in import cuda
from tests.gpu.stand_in import machine as _machine

VERSION = 13990
GRANULARITY = 2**21
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT = 1, 2, 100, 201
INVALID_HANDLE, NOT_READY, CAPTURE_IMPLICIT, UNKNOWN = 400, 600, 906, 999
_FIRST_CONTEXT = 100
_RELAXED = 2
_DESCRIPTOR = 1

_SOURCE = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = lookup(name);
    return 0;
}
int cuDriverGetVersion(int *version) {
    return ((int (*)(int *))lookup("cuDriverGetVersion"))(version);
}
"""
_functions = {}
Int, Word = POINTER(c_int), POINTER(c_uint64)


class Refused(Exception):
    """Its argument is the status."""


def require(condition, status=INVALID_VALUE):
    if not condition:
        raise Refused(status)


def export(*types, needs_context=True, spoils_capture=False):
    def register(function):
        def call(*arguments):
            machine, name = _machine.current, function.__name__
            if machine is None:
                return NO_DEVICE
            try:
                machine.calls[name] += 1
                require(machine.calls[name] <= machine.fails_after.get(name, math.inf), UNKNOWN)
                require(machine.thread.has_context or not needs_context, INVALID_CONTEXT)
                if spoils_capture:
                    machine.forbid_in_capture(name)
                return function(machine, *arguments) or 0
            except Refused as refusal:
                return refusal.args[0]
            except _machine.CopyFailed:
                return UNKNOWN
            except BaseException:
                machine.mistakes.append(traceback.format_exc())
                return UNKNOWN

        _functions[function.__name__] = ctypes.CFUNCTYPE(c_int, *types)(call)
        return function

    return register


# Devices and contexts.


@export(c_uint, needs_context=False)
def cuInit(machine, flags):
    machine.is_driver_started = True
    require(machine.devices, NO_DEVICE)


@export(Int, needs_context=False)
def cuDriverGetVersion(machine, version):
    version[0] = VERSION


@export(Int, needs_context=False)
def cuDeviceGetCount(machine, count):
    count[0] = machine.devices


@export(c_void_p, c_int, needs_context=False)
def cuDeviceGetUuid(machine, uuid, device):
    ctypes.memmove(uuid, bytes([0, machine.visible[device]] * 8), 16)


@export(Int, c_int, c_int, needs_context=False)
def cuDeviceCanAccessPeer(machine, can, device, peer):
    can[0] = machine.has_peer_access and device != peer


@export(Word, c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(machine, context, device):
    require(0 <= device < machine.devices)
    machine.contexts.add(device)
    context[0] = _FIRST_CONTEXT + device


@export(Word, needs_context=False)
def cuCtxGetCurrent(machine, context):
    context[0] = _FIRST_CONTEXT + machine.thread.device if machine.thread.has_context else 0


@export(c_uint64, needs_context=False)
def cuCtxPushCurrent(machine, context):
    thread = machine.thread
    thread.pushed.append((thread.device, thread.has_context))
    thread.device, thread.has_context = context - _FIRST_CONTEXT, True


@export(Word)
def cuCtxPopCurrent(machine, context):
    machine.thread.device, machine.thread.has_context = machine.thread.pushed.pop()


@export(Int, needs_context=False)
def cuThreadExchangeStreamCaptureMode(machine, mode):
    previous, machine.thread.is_relaxed = machine.thread.is_relaxed, mode[0] == _RELAXED
    mode[0] = _RELAXED if previous else 0


# Streams and events.


def _queue(machine, stream):
    # What 0 means depends on CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM.
    require(stream, INVALID_HANDLE)
    if stream == 1 and machine.is_capturing_blocking_stream:
        machine.mistake("using the legacy stream spoils the capture of a blocking stream")
    queue = machine.queue(stream)
    require(queue.device == machine.thread.device, INVALID_HANDLE)
    return queue


@export(Word, c_uint)
def cuStreamCreate(machine, stream, flags):
    stream[0] = machine.new_stream(not flags & 1)


@export(c_uint64, Int)
def cuStreamIsCapturing(machine, stream, status):
    require(stream != 1 or not machine.is_capturing_blocking_stream, CAPTURE_IMPLICIT)
    _queue(machine, stream)
    status[0] = 0


@export(c_uint64, spoils_capture=True)
def cuStreamQuery(machine, stream):
    _queue(machine, stream)
    return cuda.runtime.streamQuery(stream)


@export(c_uint64, spoils_capture=True)
def cuStreamSynchronize(machine, stream):
    machine.wait(machine.enqueue(_queue(machine, stream), None))


@export(Word, c_uint)
def cuEventCreate(machine, event, flags):
    with machine.changed:
        machine.events.append(cuda.Event())
        event[0] = len(machine.events)


@export(c_uint64, c_uint64)
def cuEventRecord(machine, event, stream):
    require(machine.events[event - 1]._device == _queue(machine, stream).device, INVALID_HANDLE)
    cuda.runtime.eventRecord(machine.events[event - 1], stream)


@export(c_uint64, needs_context=False, spoils_capture=True)
def cuEventQuery(machine, event):
    require(machine.events[event - 1].done, NOT_READY)


@export(c_uint64, spoils_capture=True)
def cuEventSynchronize(machine, event):
    machine.events[event - 1].synchronize()


# Memory.


@export(c_uint64, c_uint64, c_size_t, c_uint64)
def cuMemcpyAsync(machine, destination, source, nbytes, stream):
    machine.copy(destination, source, nbytes, _queue(machine, stream))


@export(c_uint64, c_ubyte, c_size_t, c_uint64)
def cuMemsetD8Async(machine, address, value, nbytes, stream):
    _queue(machine, stream)
    cuda.runtime.memsetAsync(address, value, nbytes, stream)


@export(Word, c_size_t, c_uint, spoils_capture=True)
def cuMemHostAlloc(machine, address, nbytes, flags):
    address[0] = cuda.alloc_pinned_memory(nbytes).obj.ctypes.data


@export(Int, c_int, c_uint64, needs_context=False)
def cuPointerGetAttribute(machine, ordinal, attribute, address):
    block = machine.find(address)
    require(attribute == 9 and block is not None)
    ordinal[0] = block.queue.device


# Memory that processes share. Its handle is the number of a descriptor.


@export(Word, Int, c_int)
def cuMemGetAllocationGranularity(machine, granularity, properties, option):
    granularity[0] = GRANULARITY


@export(Word, c_size_t, Int, c_uint64, spoils_capture=True)
def cuMemCreate(machine, handle, nbytes, properties, flags):
    kind, handle_types, location, device = properties[:4]
    require((kind, handle_types, location) == (1, _DESCRIPTOR, 1) and not nbytes % GRANULARITY)
    require(not machine.memory_limit or nbytes <= machine.memory_limit, OUT_OF_MEMORY)
    machine.forbid_on_event_loop("cuMemCreate")
    handle[0] = os.memfd_create(f"gpu-{machine.visible[device]}")
    os.ftruncate(handle[0], nbytes)
    machine.handles.add(handle[0])


@export(Int, c_uint64, c_int, c_uint64)
def cuMemExportToShareableHandle(machine, descriptor, handle, kind, flags):
    require(kind == _DESCRIPTOR and handle in machine.handles)
    descriptor[0] = os.dup(handle)


def _gpu_of(descriptor):
    name = os.readlink(f"/proc/self/fd/{descriptor}").split()[0]
    require(name.startswith("/memfd:gpu-"))
    return int(name.removeprefix("/memfd:gpu-"))


@export(Word, c_uint64, c_int, spoils_capture=True)
def cuMemImportFromShareableHandle(machine, handle, descriptor, kind):
    require(kind == _DESCRIPTOR and descriptor < 2**20 and _gpu_of(descriptor) in machine.visible)
    handle[0] = os.dup(descriptor)
    machine.handles.add(handle[0])


@export(c_uint64, spoils_capture=True)
def cuMemRelease(machine, handle):
    machine.handles.remove(handle)
    os.close(handle)


@export(Word, c_size_t, c_size_t, c_uint64, c_uint64)
def cuMemAddressReserve(machine, address, nbytes, alignment, wanted, flags):
    require(nbytes < 2**40 and not nbytes % GRANULARITY)
    address[0] = machine.reserve(nbytes).address


@export(c_uint64, c_size_t)
def cuMemAddressFree(machine, address, nbytes):
    block = machine.find(address)
    require(block.truth is None and block.size == nbytes)
    block.is_free = True


@export(c_uint64, c_size_t, c_size_t, c_uint64, c_uint64, spoils_capture=True)
def cuMemMap(machine, address, nbytes, offset, handle, flags):
    block = machine.find(address)
    require(nbytes == block.size == os.fstat(handle).st_size and not offset)
    # A broken driver maps something, but not what the other process wrote.
    memory = mmap.mmap(-1 if machine.maps_wrong_memory else handle, nbytes)
    block.truth, block.home = np.frombuffer(memory, np.uint8), _gpu_of(handle)


@export(c_uint64, c_size_t, Int, c_size_t, spoils_capture=True)
def cuMemSetAccess(machine, address, nbytes, description, count):
    block, (location, device, access) = machine.find(address), description[:3]
    require((location, access, count, nbytes) == (1, 3, 1, block.size))
    require(machine.visible[device] == block.home or machine.has_peer_access)
    block.queue = machine.legacy[device]


@export(c_uint64, c_size_t, spoils_capture=True)
def cuMemUnmap(machine, address, nbytes):
    machine.forbid_on_event_loop("cuMemUnmap")
    machine.find(address).truth = None


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _lookup(name):
    return ctypes.cast(_functions.get(name.decode()), c_void_p).value


@functools.cache
def bind():
    """Have cuda-bindings load this. That is for good, and works only before its first call."""
    path = Path(__file__).parents[3] / "build" / "stand-in" / "driver.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_name(str(os.getpid()))
        # Whoever then asks for the driver by this name gets this library.
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libcuda.so.1",
            "-x",
            "c",
            "-",
            "-o",
            fresh,
        ]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        fresh.rename(path)
    library = ctypes.CDLL(str(path))
    c_void_p.in_dll(library, "lookup").value = ctypes.cast(_lookup, c_void_p).value


def is_free_to_bind():
    """False where tests may use a real GPU. This starts no driver."""
    has_device = glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/dxg")
    return not has_device or os.environ.get("CUDA_VISIBLE_DEVICES") == ""


def is_bound():
    return importlib.import_module("cuda.bindings.driver").cuDriverGetVersion()[1] == VERSION
