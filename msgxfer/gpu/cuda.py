"""Finding a GPU, and remembering each library's device and stream as a call begins."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from msgxfer.errors import DeviceError
from msgxfer.gpu import driver
from msgxfer.system import extras

allocator: ContextVar[Callable[[int], Any] | None] = ContextVar("allocator", default=None)
"""Takes the place of CuPy's own, for the receives that begin while it is set."""

_modules: dict[str, Any] = sys.modules
# Looking for a driver that isn't there is slow, so each CuPy module is asked only once.
_without_driver: Any = None
_imported: Any = None


def cupy() -> Any:
    global _imported
    module = _modules.get("cupy")
    if module is None or module is not _imported:
        # This waits for a thread that is still importing it.
        module = _imported = importlib.import_module("cupy")
    return module


class Api:
    """What every message calls of CuPy, looked up once."""

    def __init__(self, module: Any) -> None:
        cuda, runtime = module.cuda, module.cuda.runtime
        self.module, self.ndarray, self.alloc = module, module.ndarray, cuda.alloc
        self.null_stream, self.get_current_stream = cuda.Stream.null, cuda.get_current_stream
        self.getDevice = runtime.getDevice
        self.ctxGetCurrent = cuda.driver.ctxGetCurrent
        self.CUDADriverError = cuda.driver.CUDADriverError


_api: Api | None = None
# Threads that race to set `_api` must agree, or one would free what another is reading.
_api_by_module: dict[Any, Api] = {}


def api() -> Api:
    return _api_of(cupy())


def _api_of(module: Any) -> Api:
    global _api
    if _api is None or _api.module is not module:
        _api = _api_by_module.setdefault(module, Api(module))
    return _api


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
        count = driver.started().count
    except RuntimeError as error:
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


class Place:
    """Where one library allocates."""

    device: int | None
    """None if no library could be asked. It is then whichever is current later."""
    stream: Any
    """The library's own stream object. None is the default stream."""
    allocate: Callable[[int], Any] | None


class Current:
    """CuPy and PyTorch each have their own current stream."""

    cupy: Place
    torch: Place

    def is_like(self, other: "Current") -> bool:
        pairs = (self.cupy, other.cupy), (self.torch, other.torch)
        return all((a.device, a.stream) == (b.device, b.stream) for a, b in pairs)


# Compiled, these two are much quicker than calling a class.
def _place(device: int | None, stream: Any) -> Place:
    place = Place.__new__(Place)
    place.device, place.stream, place.allocate = device, stream, None
    return place


def _current(for_cupy: Place, for_torch: Place) -> Current:
    made = Current.__new__(Current)
    made.cupy, made.torch = for_cupy, for_torch
    return made


UNKNOWN = _current(_place(None, None), _place(None, None))
_UNTOUCHED = _place(0, None)


def current(device: int | None = None) -> Current:
    """What is current now, or current on `device`.

    Any receive may get a GPU array, so this runs in programs that have no use for a GPU. It
    imports nothing, and starts neither a context nor the driver, which would break `fork`.
    """
    for_cupy, for_torch = _cupy_place(device), _torch_place(device)
    allocate = allocator.get()
    if for_cupy is None and for_torch is None and device is None and allocate is None:
        return UNKNOWN
    known = for_cupy or for_torch
    default = _place(device if known is None else known.device, None)
    for_cupy = for_cupy or default
    if allocate is not None:
        for_cupy = _place(for_cupy.device, for_cupy.stream)
        for_cupy.allocate = allocate
    return _current(for_cupy, for_torch or default)


def _cupy_place(device: int | None) -> Place | None:
    global _without_driver
    module: Any = _modules.get("cupy")
    if module is None or module is _without_driver:
        return None
    try:
        calls = _api_of(module)
    except AttributeError:  # Another thread is still importing it.
        return None
    try:
        if device is None:
            # Unlike the runtime's calls, this fails instead of starting the driver.
            calls.ctxGetCurrent()
            device = calls.getDevice()
        return _place(device, calls.get_current_stream(device))
    except calls.CUDADriverError:
        return _UNTOUCHED
    except Exception:
        _without_driver = module
        return None


def _torch_place(device: int | None) -> Place | None:
    module = _modules.get("torch")
    cuda = None if module is None else getattr(module, "cuda", None)
    if cuda is None or not hasattr(cuda, "current_stream") or not cuda.is_initialized():
        return None
    stream = cuda.current_stream(device)
    return _place(stream.device_index, stream)
