"""Importing msgxfer changes no process-wide setting, and loads no optional package."""

import json
import subprocess
import sys

import pytest

OPTIONAL = {"cupy", "dask", "distributed", "ml_dtypes", "torch", "ucxx", "uvloop", "zmq"}

SCRIPT = """
import asyncio, gc, json, logging, os, resource, signal, socket, sys, threading, warnings
import msgpack, numpy

def settings():
    limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    return {name: repr(value) for name, value in {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "limits": [resource.getrlimit(limit) for limit in limits],
        "affinity": os.sched_getaffinity(0),
        "descriptors": os.listdir("/proc/self/fd"),
        "threads": os.listdir("/proc/self/task"),
        "loop policy": asyncio.get_event_loop_policy(),
        "warnings": warnings.filters,
        "logging": (logging.root.level, logging.root.handlers, logging.getLoggerClass()),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "interpreter": (sys.getrecursionlimit(), sys.getswitchinterval(), sys.path, sys.meta_path),
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook),
        "sockets": socket.getdefaulttimeout(),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
    }.items()}

class Recorder:
    # Sees an attempt to import even where the package isn't installed.
    def find_spec(self, name, path=None, target=None):
        tried.append(name.partition(".")[0])

# The test process has imported msgxfer, so what this one inherits could hide a change.
os.environ.clear()
resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, signal.SIG_DFL)

tried = []
sys.meta_path.insert(0, Recorder())
before = settings()
import msgxfer
msgxfer.deserialize(*msgxfer.serialize({"a": numpy.arange(3)}))
print(json.dumps({"before": before, "after": settings(), "tried": tried}))
"""


@pytest.fixture(scope="module")
def report():
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT]))


def test_no_setting_changes(report):
    assert report["after"] == report["before"]


def test_no_optional_package_is_loaded(report):
    assert "msgxfer" in report["tried"]
    assert not OPTIONAL.intersection(report["tried"])
