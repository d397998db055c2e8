"""Loading ucxx, and the UCX context that the connections of one reactor share."""

import ctypes
import functools
import importlib
import os
import weakref
from collections import deque
from types import SimpleNamespace
from typing import Any

from msgxfer.errors import ConnectError, describe_os_error, unavailable
from msgxfer.system import extras, forks
from msgxfer.system.reactor import Reactor

_OLDEST_UCXX = (0, 52)

# Read once, as UCX loads. Otherwise it takes SIGHUP, and older releases the crash signals too.
_WHILE_LOADING = {"UCX_DEBUG_SIGNO": "0", "UCX_HANDLE_ERRORS": "none"}

# Each holds unless the user has set it, or one of the more specific variables beside it.
_DEFAULTS = {
    # Surviving a peer's death rules out shared memory unless these two are set. They are safe
    # here: a dead peer can wedge only its own connection's worker, and nothing that was read
    # from a sender counts until it commits the message.
    "MM_ERROR_HANDLING": ("y", "POSIX_ERROR_HANDLING", "SYSV_ERROR_HANDLING"),
    "CMA_MEMORY_INVALIDATE": ("y",),
    # It also makes the TCP lane send a segment at a time. This is as much as a receiver takes.
    "TCP_TX_SEG_SIZE": ("64K", "TCP_RX_SEG_SIZE"),
}

# Importing ucxx chooses these for GPUs, by what it finds of the machine.
_CHOSEN_BY_UCXX = ("MAX_RNDV_RAILS", "RNDV_FRAG_MEM_TYPE", "CUDA_COPY_MAX_REG_RATIO")

# UCX can't end a half-arrived eager message whose sender is gone, and ucxx then hangs in close.
_ALWAYS_RENDEZVOUS = {"RNDV_THRESH": "0"}

# More than a context, a worker and an endpoint take on a host with a few devices.
_DESCRIPTORS = 32
_SPARE_BLOCKS = 6


@functools.cache
def load() -> SimpleNamespace:
    """Import ucxx's low-level API, and undo what importing it does to the environment."""
    check_descriptors()
    inherited = set(os.environ)
    for name, value in _WHILE_LOADING.items():
        os.environ.setdefault(name, value)
    try:
        api = importlib.import_module("ucxx._lib.libucxx")
        arrays = importlib.import_module("ucxx._lib.arr")
    except ImportError as error:
        raise unavailable(f"ucx:// needs ucxx ({error}): {how_to_install()}") from error
    finally:
        added = [name for name in set(os.environ) - inherited if name.startswith("UCX_")]
        chosen = {name.removeprefix("UCX_"): os.environ.pop(name) for name in added}
    version = importlib.import_module("ucxx").__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_UCXX:
        oldest = ".".join(map(str, _OLDEST_UCXX))
        raise unavailable(
            f"ucx:// needs ucxx {oldest} or later, not {version}: uninstall it, "
            f"then {how_to_install()}"
        )
    defaults = {name: (chosen[name],) for name in _CHOSEN_BY_UCXX if name in chosen}
    return SimpleNamespace(**vars(api), Array=arrays.Array, defaults=defaults)


def how_to_install() -> str:
    return f"pip install 'msgxfer[{extras.suited('ucx')}]'"


def check_descriptors() -> None:
    """Fail now if there are too few. UCX would hide the cause, or abort the process."""
    taken: list[int] = []
    try:
        while len(taken) < _DESCRIPTORS:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        shortage = ConnectError(f"UCX can't start: {describe_os_error(error)}")
        shortage.errno = error.errno
        raise shortage from error
    finally:
        for descriptor in taken:
            os.close(descriptor)


def release_cancelled(endpoint: Any) -> None:
    """Make a closed endpoint let go of the requests that it cancelled.

    They refer to each other, which would keep the worker for good. The method that parts them,
    ucxx::Endpoint::getCancelingSize, is in ucxx's C++ API alone.
    """
    method = getattr(_native_library(), "_ZNK4ucxx8Endpoint16getCancelingSizeEv", None)
    if method is not None:
        method(ctypes.c_void_p(endpoint.ucxx_ptr))


@functools.cache
def _native_library() -> ctypes.CDLL:
    return ctypes.CDLL(load().__file__)


def abandon(*objects: object) -> None:
    """Keep these from ever being freed, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def has_cuda(context: Any) -> bool:
    # `cuda_support` reflects the settings, and is true on a machine with no GPU as well.
    return bool(context.cuda_support) and "cuda_copy/" in context.info


class Context:
    """Lives as long as a connection uses it. Its thread and descriptors go with it."""

    # UCX's event thread doesn't survive a fork, and its epoll set stays the parent's.
    is_forked = False

    def __init__(self, is_loopback: bool) -> None:
        api = load()
        self.handle: Any = api.UCXContext(
            settings_for(is_loopback), (api.Feature.TAG, api.Feature.WAKEUP)
        )
        self.has_cuda = has_cuda(self.handle)
        # Chunk buffers are used again, since fresh memory is slow to touch and to register.
        self.spare_blocks: deque[memoryview] = deque(maxlen=_SPARE_BLOCKS)
        forks.in_child(self, Context._disown)

    def _disown(self) -> None:
        Context.is_forked = True
        abandon(self)


_contexts: weakref.WeakValueDictionary[tuple[int, bool], Context] = weakref.WeakValueDictionary()


def require() -> None:
    """Raise ConnectError if this process can't use UCX."""
    load()
    if Context.is_forked:
        raise unavailable(
            "this process was forked while its parent had a ucx:// connection, and UCX doesn't "
            "survive that: start it with multiprocessing's spawn or forkserver method"
        )


def shared_context(reactor: Reactor, is_loopback: bool) -> Context:
    key = id(reactor), is_loopback
    context = _contexts.get(key)
    if context is None:
        context = _contexts[key] = Context(is_loopback)
    return context


def settings_for(is_loopback: bool) -> dict[str, str]:
    # UCX listens on every device that it may use, which a loopback connection mustn't cause.
    defaults = load().defaults | _DEFAULTS | ({"NET_DEVICES": ("lo",)} if is_loopback else {})
    return _ALWAYS_RENDEZVOUS | {
        name: value
        for name, (value, *specific) in defaults.items()
        if not any(f"UCX_{each}" in os.environ for each in (name, *specific))
    }
