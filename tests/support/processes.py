"""Real second processes that start in milliseconds.

They are forked from a server that has done the slow imports. That server is a fresh
interpreter, so they share no descriptor, hash seed or registered type with the test.
"""

import asyncio
import multiprocessing
import os
import signal
import traceback
from multiprocessing.connection import Connection

from tests.support import blocking
from tests.support.transports import LOOPS

_CONTEXT = multiprocessing.get_context("forkserver")
_PATIENCE = 60


def start_fork_server():
    """Call before any test counts descriptors: the server's own stay open."""
    slow = ["numpy.testing", "pytest", "tests.support.link", "tests.support.load_ucx"]
    _CONTEXT.set_forkserver_preload(slow)
    first = _CONTEXT.Process(target=int)
    first.start()
    first.join()
    first.close()


class ChildFailed(Exception):
    """The other process raised. The text is its traceback."""


class Line:
    """One end of a pipe between a test and its child, to keep the two in step."""

    def __init__(self, pipe):
        self._pipe = pipe

    def tell(self, value=None):
        self._pipe.send(value)

    def block(self):
        """Return the next thing that the other side tells, without turning the event loop."""
        with blocking.paused():
            assert self._pipe.poll(_PATIENCE), "the other process has told nothing"
        value = self._pipe.recv()
        if isinstance(value, ChildFailed):
            raise value
        return value

    def tell_and_block(self):
        """With no moment in between in which a blocking call's thread could read."""
        with blocking.paused():
            self.tell()
            self._pipe.poll(_PATIENCE)
        return self.block()

    async def hear(self):
        """Return the next thing that the other side tells, while the event loop runs."""
        while not self._pipe.poll():
            await asyncio.sleep(0.002)
        return self.block()


class Child(Line):
    """Runs `await program(parent, *args)` in a new process, on this process's kind of loop.

    `program` is a module-level function and `parent` is its `Line`. What it returns is the last
    thing that the child tells. If it raises, `hear` and `block` raise `ChildFailed`.
    """

    def __init__(self, program, *args):
        ours, theirs = _CONTEXT.Pipe()
        super().__init__(ours)
        loop_name = type(asyncio.get_running_loop()).__module__.partition(".")[0]
        self._process = _CONTEXT.Process(target=_run, args=(loop_name, program, theirs, args))
        with theirs:
            self._process.start()
        self.pid = self._process.pid

    def join(self):
        """Return the exit code once the process is gone, without turning the event loop."""
        self._process.join(_PATIENCE)
        assert self._process.exitcode is not None, "the other process hasn't exited"
        return self._process.exitcode

    def kill(self):
        """`kill -9`, and wait until the process is gone."""
        if self._process.is_alive():
            self._process.kill()
        self.join()

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def dispose(self):
        self.kill()
        self._process.close()
        self._pipe.close()


def run_told(descriptor):
    """In a new interpreter, run the program that comes through an inherited pipe."""
    pipe = Connection(descriptor)
    program, args = pipe.recv()
    _run("asyncio", program, pipe, args)


def _run(loop_name, program, pipe, args):
    parent = Line(pipe)
    errors = []
    try:
        with asyncio.Runner(loop_factory=LOOPS[loop_name]) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            result = runner.run(program(parent, *args))
        assert not errors, f"unhandled in the loop: {errors}"
    except BaseException:
        parent.tell(ChildFailed(traceback.format_exc()))
        raise
    parent.tell(result)
