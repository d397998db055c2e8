"""Finding CuPy and a GPU, and remembering the device and stream on which a call began."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgxfer.errors import DeviceError
from msgxfer.system import extras

# Looking for a driver that isn't there is slow, so each CuPy module is asked only once.
_without_driver: Any = None


def cupy() -> Any:
    return sys.modules.get("cupy") or importlib.import_module("cupy")


def why_no_cupy() -> str:
    return f"CuPy can't be imported: install msgxfer's `{extras.suited('cuda')}` extra"


def unavailable(device: str, reason: object) -> DeviceError:
    return DeviceError(
        f"can't put the message on the device {device!a}: {reason}. "
        'Nothing is lost: ask again with device="cpu" to have it on the host'
    )


def require(device: str, index: int | None) -> None:
    """Raise DeviceError unless there is a GPU, with this index if there is one."""
    try:
        count = cupy().cuda.runtime.getDeviceCount()
    except ImportError as error:
        raise unavailable(device, why_no_cupy()) from error
    except Exception as error:
        raise unavailable(device, f"CUDA finds no GPU here ({error})") from error
    if count <= (index or 0):
        raise unavailable(device, f"the number of GPUs here is {count}")


@contextlib.contextmanager
def using(device: int, stream: Any) -> Iterator[None]:
    """Make a device and a CuPy stream current for a moment."""
    cuda = cupy().cuda
    with cuda.Device(device):
        # Leaving `with stream` would undo the caller's own `use()`.
        previous = cuda.get_current_stream()
        stream.use()
        try:
            yield
        finally:
            previous.use()


class Place(NamedTuple):
    """Where one library allocates."""

    device: int | None
    """None if no library could be asked. It is then whichever is current later."""
    stream: Any
    """The library's own stream object. None is the default stream."""


class Current(NamedTuple):
    """CuPy and PyTorch each have their own current stream."""

    cupy: Place
    torch: Place


UNKNOWN = Current(Place(None, None), Place(None, None))
_UNTOUCHED = Place(0, None)


def current(device: int | None = None) -> Current:
    """What is current now, or current on `device`.

    Any receive may get a GPU array, so this runs in programs that have no use for a GPU. It
    imports nothing, and starts neither a context nor the driver, which would break `fork`.
    """
    for_cupy, for_torch = _cupy_place(device), _torch_place(device)
    if for_cupy is None and for_torch is None and device is None:
        return UNKNOWN
    default = Place((for_cupy or for_torch or Place(device, None)).device, None)
    return Current(for_cupy or default, for_torch or default)


def _cupy_place(device: int | None) -> Place | None:
    global _without_driver
    module: Any = sys.modules.get("cupy")
    if module is None or module is _without_driver:
        return None
    try:
        cuda = module.cuda
        driver_error = cuda.driver.CUDADriverError
    except AttributeError:  # Another thread is still importing it.
        return None
    try:
        if device is None:
            # Unlike the runtime's calls, this fails instead of starting the driver.
            cuda.driver.ctxGetCurrent()
            device = cuda.runtime.getDevice()
        return Place(device, cuda.get_current_stream(device))
    except driver_error:
        return _UNTOUCHED
    except Exception:
        _without_driver = module
        return None


def _torch_place(device: int | None) -> Place | None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not hasattr(cuda, "current_stream") or cuda is None or not cuda.is_initialized():
        return None
    stream = cuda.current_stream(device)
    return Place(stream.device_index, stream)
