"""A plugin that runs each kind of case only where its outcome can differ.

Most tests have a variant for each transport, and for each event loop or face. Above the stream,
all sockets share their code, so shared memory and TCP stand for the rest. `make test-all` sets
MSGXFER_TEST_EVERYTHING=1, which keeps every variant.
"""

import os
from pathlib import Path

EVERYTHING = bool(os.environ.get("MSGXFER_TEST_EVERYTHING"))

# Where a transport's own code decides: how bytes move, how it ends, and who may connect.
_BY_TRANSPORT = (
    "conformance/test_promise_01",
    "conformance/test_promise_03",
    "conformance/test_promise_05_cancelled_sends",
    "conformance/test_promise_07",
    "conformance/test_promise_08",
    "connection/",
    "faults/test_exhaustion",
    "faults/test_forks",
    "faults/test_kills",
    "faults/test_late_readers",
    "gpu/test_round_trips",
    "security/test_strangers",
    "security/test_tls",
    "security/test_tokens",
    "transports/",
)
# Where the way of waiting decides.
_BY_LOOP = (
    "conformance/test_promise_05",
    "conformance/test_promise_07",
    "conformance/test_promise_08",
    "conformance/test_promise_09",
    "connection/",
    "faults/test_interrupts",
    "runtime/",
    "transports/",
)
_TESTS = Path(__file__).parents[1]


def _is_needed(item):
    if not hasattr(item, "callspec"):
        return True
    path = item.path.relative_to(_TESTS).as_posix()
    transport, parts = item.callspec.params.get("transport"), item.callspec.id.split("-")
    is_named = any(mark.args[0] == "transport" for mark in item.iter_markers("parametrize"))
    differs = is_named or path.startswith(_BY_TRANSPORT)
    if not path.startswith("conformance/"):
        parts = [part for part in parts if part == "uvloop"]
    if "uvloop_without_loans" in parts:
        return differs
    if "uvloop" in parts or "mixed" in parts:
        is_usual = transport in (None, "shm", "tcp") or path.startswith("transports/")
        return is_usual and path.startswith(_BY_LOOP)
    if "blocking" in parts:
        return transport in (None, "shm") or (transport == "tcp" and differs)
    return transport in (None, "shm", "tcp") or differs


def pytest_collection_modifyitems(items):
    if not EVERYTHING:
        items[:] = [item for item in items if not _is_ours(item) or _is_needed(item)]


def _is_ours(item):
    return item.path.is_relative_to(_TESTS)
