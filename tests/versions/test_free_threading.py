"""Many threads on all that a process shares. Without a GIL they run truly at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass

import numpy as np
import pytest

import msgxfer
from msgxfer import sync
from msgxfer.system import buffers
from tests.support import commands

THREADS = 6


def in_threads(work):
    barrier = threading.Barrier(THREADS)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def message_of(thread, step):
    """Keys and dtypes that overflow the caches, and sizes that share the pool's blocks."""
    return {
        f"key {thread} {step}": (thread, step),
        "text": np.full(2, str(thread), f"U{step % 200 + 1}"),
        "block": np.full(1024 << step % 6, thread << 16 | step),
    }


def check(message, thread, step):
    expected = message_of(thread, step)
    assert list(message) == list(expected)
    for key, value in expected.items():
        np.testing.assert_array_equal(message[key], value, strict=True)


@pytest.mark.skipif("t" not in sys.abiflags, reason="needs a free-threaded Python")
def test_no_compiled_module_turns_the_gil_on():
    code = """
import importlib, pathlib, sys, msgxfer
package = pathlib.Path(msgxfer.__file__).parent
for path in package.rglob("*.so"):
    folders = path.parent.relative_to(package.parent).parts
    importlib.import_module(".".join([*folders, path.name.partition(".")[0]]))
print("msgxfer.queues._ports" in sys.modules, sys._is_gil_enabled())
"""
    assert commands.output_of(commands.run("-c", code)) == "True False\n"


@pytest.mark.parametrize("scheme", ["shm", "tcp"])
@pytest.mark.parametrize("connections", [1, THREADS])
def test_requests(scheme, connections):
    with sync.listen(f"{scheme}://127.0.0.1:0", lambda ep: ep.serve(lambda x: x)) as listener:
        endpoints = [sync.connect(listener.address) for _ in range(connections)]

        def ask(thread):
            ep, last = endpoints[thread % connections], None
            for step in range(300):
                answer = ep.request(message_of(thread, step), timeout=30)
                check(answer, thread, step)
                assert not ep.closed
                if last is not None:  # Its memory hasn't gone to another message.
                    check(last, thread, step - 1)
                last = answer

        try:
            in_threads(ask)
        finally:
            for ep in endpoints:
                ep.close()


def test_one_pipe():
    first, second = sync.Pipe()

    def exchange(thread):
        seen = []
        for step in range(300):
            first.send((thread, step, message_of(thread, step), range(step % 2) or None))
            sender, sent_at, message, _ = second.recv()
            check(message, sender, sent_at)
            seen.append((sender, sent_at))
        return seen

    with first, second:
        seen = sorted(each for one in in_threads(exchange) for each in one)
    assert seen == [(thread, step) for thread in range(THREADS) for step in range(300)]


def test_registering_while_others_encode():
    def work(thread):
        for step in range(20):
            cls = msgxfer.register(make_dataclass(f"Threaded{thread}x{step}", ["value"]))
            copy = msgxfer.deserialize(*msgxfer.serialize(cls(message_of(thread, step))))
            assert type(copy) is cls
            check(copy.value, thread, step)

    in_threads(work)


def test_a_list_that_another_thread_refills_is_never_read_after_it_is_freed():
    shared = [0.5] * 1000

    def work(thread):
        for step in range(1000):
            if thread % 2:
                shared[:] = [step + 0.5 for _ in range(1000)]
            else:
                copy = msgxfer.deserialize(*msgxfer.serialize(shared))
                assert copy == [copy[0]] * 1000

    in_threads(work)


def test_a_block_of_the_pool_has_one_user_at_a_time():
    handed_on = [None]

    def work(thread):
        for _ in range(3000):
            array = buffers.allocate((4096,), np.dtype(np.uint8))
            array[:] = thread
            earlier, handed_on[0] = handed_on[0], (thread, array[1:])
            assert earlier is None or (earlier[1] == earlier[0]).all()

    buffers.add_user()
    try:
        in_threads(work)
    finally:
        buffers.remove_user()
