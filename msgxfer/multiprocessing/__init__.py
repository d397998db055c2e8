"""`multiprocessing` with queues, pipes and pools that are quick, and survive a killed process.

Every other name is the standard module's own. docs/multiprocessing.md describes the differences.
"""

import importlib.util
import multiprocessing as _standard
from typing import TYPE_CHECKING, Any

from msgxfer.multiprocessing._collate import collate
from msgxfer.multiprocessing._context import DefaultContext, get_context
from msgxfer.multiprocessing._executor import ProcessPoolExecutor

_default = DefaultContext()
Pipe, Pool = _default.Pipe, _default.Pool
if TYPE_CHECKING:  # Type checkers take the standard ones for classes too.
    from msgxfer.multiprocessing._queues import JoinableQueue, Queue, SimpleQueue
else:
    JoinableQueue, Queue, SimpleQueue = _default.JoinableQueue, _default.Queue, _default.SimpleQueue

__all__ = [
    "JoinableQueue",
    "Pipe",
    "Pool",
    "ProcessPoolExecutor",
    "Queue",
    "SimpleQueue",
    "collate",
    "get_context",
]
__all__ += [name for name in _standard.__all__ if name not in __all__]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """The standard module's other names, and its submodules such as `connection`."""
    if not name.startswith("_"):
        if hasattr(_standard, name):
            return getattr(_standard, name)
        if importlib.util.find_spec(f"multiprocessing.{name}") is not None:
            return importlib.import_module(f"multiprocessing.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
