"""Delivering what a TCP socket still holds, once its endpoint or its process has gone.

The kernel does that for a closed socket only for a few minutes, and only while the peer sends
nothing: one byte of credit draws a reset. Waiting at exit won't do either, since the reader may be
waiting for this process to end. So `cat` keeps the socket open and reads it, until the peer closes.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import socket
import subprocess
import threading
import time
from functools import cache

from msgxfer.transports import tcp

# The shell returns at once, which leaves this process no child to reap.
_KEEPER = ["/bin/sh", "-c", "exec 3<&0; cat <&3 &"]
# A peer that has everything may take this long to say so.
_DELAYED_ACK_SECONDS = 0.05

# Not weak: the collector could close a dropped endpoint's socket before the endpoint hands it over.
_sockets: set[socket.socket] = set()


def hand_over(sock: socket.socket) -> None:
    """The caller must not read or write the socket again."""
    tcp.restore_patience(sock)
    # With no process to be had, the kernel still does what it would for any socket.
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
        os.set_blocking(sock.fileno(), True)
        subprocess.run(
            _KEEPER,
            stdin=sock.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )


def hand_over_at_exit(sock: socket.socket) -> None:
    """If it is still open then, with bytes that the peer's host lacks."""
    _install_hooks(os.getpid())
    _sockets.add(sock)


def forget(sock: socket.socket) -> None:
    _sockets.discard(sock)


class _AfterExitHandlers:
    """atexit drops its handlers' arguments once all have run, and any of them may still send."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid():
            _hand_over_all()


@cache
def _install_hooks(pid: int) -> None:
    atexit.register(id, _AfterExitHandlers())
    # multiprocessing's children, unless spawned, skip atexit. They drop its hooks as they start.
    multiprocessing.util.register_after_fork(_AfterExitHandlers, _install_child_hook)
    if multiprocessing.parent_process() is not None:
        _install_child_hook(None)


def _install_child_hook(_: object) -> None:
    if multiprocessing.get_start_method(allow_none=True) != "spawn":
        multiprocessing.util.Finalize(None, _on_child_exit, exitpriority=-100)


def _on_child_exit() -> None:
    # Such a child comes here before its threads have ended, and they may still be sending.
    if _running_threads():
        threading.Thread(target=_hand_over_all, name="msgxfer exit").start()
    else:
        _hand_over_all()


def _running_threads() -> list[threading.Thread]:
    others = set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}
    return [thread for thread in others if not thread.daemon]


def _hand_over_all() -> None:
    while threads := _running_threads():
        threads[0].join()
    deadline = time.monotonic() + _DELAYED_ACK_SECONDS
    for sock in list(_sockets):
        while _holds_bytes(sock) and time.monotonic() < deadline:
            time.sleep(0.001)
        if _holds_bytes(sock):
            with contextlib.suppress(OSError), sock.dup() as taken, socket.socket() as blank:
                # A daemon thread that read on would see a stream with holes.
                os.dup2(blank.fileno(), sock.fileno(), inheritable=False)
                hand_over(taken)


def _holds_bytes(sock: socket.socket) -> bool:
    if sock.fileno() < 0:
        return False
    return not tcp.counts_unacknowledged(sock) or tcp.unacknowledged(sock) > 0
