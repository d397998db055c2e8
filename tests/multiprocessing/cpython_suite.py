"""CPython's own tests, on our classes: cpython_suite.py START_METHOD [PART OF A NAME ...]

Many of them name the standard classes, so those names are replaced, here and in spawned children.
A test that makes none of our queues fails.
"""

import concurrent.futures
import importlib
import importlib.util
import multiprocessing
import sys
import unittest

import msgxfer.multiprocessing as mp
from msgxfer.queues import ports

for name in ("Queue", "JoinableQueue", "SimpleQueue", "Pipe", "Pool"):
    setattr(multiprocessing, name, getattr(mp, name))
concurrent.futures.ProcessPoolExecutor = mp.ProcessPoolExecutor

# A spawned child has the same arguments, and looks for its test's class here.
importlib.import_module("test._test_multiprocessing").install_tests_in_module_dict(
    globals(), sys.argv[1]
)

CLASSES = ("TestQueue", "TestPool", "TestConnection", "TestPoll", "TestSimpleQueue", "TestWait")
LEFT_OUT = {
    "test_queue_feeder_donot_stop_onexc": "there is no feeder: put raises",
    "test_queue_feeder_on_queue_feeder_error": "there is no feeder: put raises",
    "test_python_finalization_error": "there is no feeder that could fail to start",
    "test_closed_queue_empty_exceptions": "there is no feeder: empty works after close",
    "test_fd_transfer": "an end's descriptor is only for waiting on",
    "test_large_fd_transfer": "an end's descriptor is only for waiting on",
    "test_missing_fd_transfer": "an end's descriptor is only for waiting on",
}
# These use sockets, or a fresh interpreter, or fail before they have made a queue.
NOT_OURS = ("NotLeak", "Eintr", "test_wait_socket", "test_max_workers_", "via_atexit_handler")


def cases_in(suite):
    for each in suite:
        yield from cases_in(each) if isinstance(each, unittest.TestSuite) else [each]


def multiprocessing_cases():
    for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(sys.modules[__name__])):
        if type(case).__name__.removeprefix("WithProcesses").startswith(CLASSES):
            yield case


def executor_cases(method):
    if importlib.util.find_spec("test.test_concurrent_futures") is not None:
        module = importlib.import_module("test.test_concurrent_futures")
        for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
            if getattr(case, "ctx", None) == method:
                yield case


class Result(unittest.TextTestResult):
    """`_TestPool` makes its pool once, for all its tests."""

    queues_made = 0

    def startTest(self, test):
        Result.queues_made = int(isinstance(getattr(test, "pool", None), mp._pool.Pool))
        super().startTest(test)

    def addSuccess(self, test):
        if Result.queues_made:
            super().addSuccess(test)
        else:
            self.failures.append((test, "it never reached msgxfer"))


def counted(*arguments, port_pair=ports.port_pair, **options):
    Result.queues_made += 1
    return port_pair(*arguments, **options)


def main(method, *wanted):
    ports.port_pair = counted
    cases = [
        case
        for case in [*multiprocessing_cases(), *executor_cases(method)]
        if any(part in case.id() for part in wanted or [""])
        and not any(part in case.id() for part in [*LEFT_OUT, *NOT_OURS])
    ]
    result = unittest.TextTestRunner(sys.stdout, resultclass=Result).run(unittest.TestSuite(cases))
    return not (result.testsRun and result.wasSuccessful())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
