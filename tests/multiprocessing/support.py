"""What the tests of queues and pools share."""

import os
import signal
import time

import numpy as np
import pytest

from msgxfer.queues import items
from tests.support.data import MiB

every_method = pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"], indirect=True)
PATIENCE = 30


def held_by(end):
    """The bytes of shared memory behind an end of a pipe, or a queue's `_reader`."""
    return os.fstat(end._port.memory.descriptor).st_blocks * 512


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finished(process):
    process.join(PATIENCE)
    return process.exitcode == 0


def kill(process):
    process.kill()
    process.join()


def stop_in_mid_item(call, *args):
    """Have this process stop itself once it has copied a part of a large item, in or out."""

    def halting(iterate):
        def pieces(source):
            for number, piece in enumerate(iterate(source)):
                if number == 2:
                    os.kill(os.getpid(), signal.SIGSTOP)
                yield piece

        return pieces

    items.pieces_of = halting(items.pieces_of)
    items.Landing.__iter__ = halting(items.Landing.__iter__)
    call(*args)


def in_pieces():
    """An item that is copied in several steps, both ways."""
    return [np.arange(MiB + number)[::2] for number in range(4)]


def wait_until_stopped(process):
    assert os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_status == (
        signal.SIGSTOP
    )
