"""`multiprocessing` with queues, pipes and pools that are quick, and survive a killed process.

Every other name is the standard module's own. docs/multiprocessing.md describes the differences.
"""

import importlib.util
import multiprocessing as _standard
from multiprocessing import *  # noqa: F403
from typing import Any

from msgxfer.multiprocessing._collate import collate
from msgxfer.multiprocessing._context import DefaultContext, get_context  # type: ignore[assignment]
from msgxfer.multiprocessing._executor import ProcessPoolExecutor

_default = DefaultContext()
JoinableQueue = _default.JoinableQueue
Pipe = _default.Pipe
Pool = _default.Pool
Queue = _default.Queue
SimpleQueue = _default.SimpleQueue

__all__ = ["ProcessPoolExecutor", "collate", "get_context"]
__all__ += [name for name in _standard.__all__ if name not in __all__]


def __getattr__(name: str) -> Any:
    """The standard module's submodules, such as `connection` and `shared_memory`."""
    if not name.startswith("_"):
        if hasattr(_standard, name):
            return getattr(_standard, name)
        if importlib.util.find_spec(f"multiprocessing.{name}") is not None:
            return importlib.import_module(f"multiprocessing.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
