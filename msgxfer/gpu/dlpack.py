"""Taking a GPU array from a DLPack producer, behind the work that it has queued."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

from msgxfer.refusal import Unsupported

CUDA_DEVICES = (2, 13)

_VERSIONED = b"dltensor_versioned"
_FLAGS_OFFSET = 8 + 2 * ctypes.sizeof(ctypes.c_void_p)
_READ_ONLY_OR_COPIED = 0b11

_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Message(threading.local):
    """Its arrays share a stream on each device, since CUDA has only 8 queues for all streams."""

    def __init__(self) -> None:
        self.streams: dict[int, Any] = {}


_message = _Message()
_is_in_use = False


def end_message() -> None:
    """Later arrays get other streams, so that they don't wait for the kernels of these."""
    if _is_in_use:
        _message.streams.clear()


def take(
    cupy: Any, obj: Any, device: int, is_writable: Callable[[], bool] | None
) -> tuple[Any, Any]:
    """Return a CuPy view, and a stream that waits for the producer's work. None is the default one.

    `is_writable` is given if the array is to be written, for a capsule that doesn't tell.
    """
    with cupy.cuda.Device(device):
        # `cupy.from_dlpack(obj)` would name the current stream, and tie that to the producer's.
        stream = _stream_on(cupy, device)
        try:
            capsule = obj.__dlpack__(stream=stream.ptr, max_version=(1, 0))
        except TypeError:
            capsule = obj.__dlpack__(stream=stream.ptr)
        except RuntimeError:
            # TensorFlow refuses any stream. Naming none means the default stream.
            capsule, stream = obj.__dlpack__(), None
        if is_writable is not None and not _shows_writable(capsule, is_writable):
            raise Unsupported("it is read-only, or doesn't show that it may be written")
        try:
            array = cupy.from_dlpack(capsule)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise Unsupported(
                f"CuPy can't take its DLPack capsule ({error}). If it is of a dtype that CuPy "
                "lacks, such as float8, pass it through torch.from_dlpack first"
            ) from error
    # Managed memory is always said to be on device 0.
    if array.data.device_id != device and stream is not None:
        with cupy.cuda.Device(device):
            ready = stream.record()
        with cupy.cuda.Device(array.data.device_id):
            stream = _stream_on(cupy, array.data.device_id)
            cupy.cuda.runtime.streamWaitEvent(stream.ptr, ready.ptr)
    return array, stream


def _stream_on(cupy: Any, current_device: int) -> Any:
    global _is_in_use
    _is_in_use, streams = True, _message.streams
    if current_device not in streams:
        streams[current_device] = cupy.cuda.Stream(non_blocking=True)
    return streams[current_device]


def _shows_writable(capsule: object, otherwise: Callable[[], bool]) -> bool:
    """CuPy itself ignores DLPack's flags, and the first version of DLPack has none."""
    if not _capsule_is(capsule, _VERSIONED):
        return otherwise()
    tensor = _capsule_pointer(capsule, _VERSIONED)
    return not ctypes.c_uint64.from_address(tensor + _FLAGS_OFFSET).value & _READ_ONLY_OR_COPIED
