"""Publishers, subscribers and other processes, all ended after the test."""

import contextlib
import multiprocessing

import pytest

from msgxfer import sync


class Stage:
    def __init__(self, transport, cleanup):
        self.transport = transport
        self._cleanup = cleanup

    def publisher(self, address=None, **options):
        options = self.transport.listen_options | options
        publisher = sync.Publisher(address or self.transport.new_address(), **options)
        return self._cleanup.enter_context(publisher)

    def subscriber(self, address, **options):
        subscriber = sync.Subscriber(address, **self.transport.connect_options | options)
        return self._cleanup.enter_context(subscriber)

    def pair(self, **options):
        publisher = self.publisher(**options)
        return publisher, self.subscriber(publisher.address, **options)

    def process(self, program, *args):
        """Run `program(pipe, *args)`, and return the process and the pipe's other end."""
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=program, args=(theirs, *args))
            process.start()
        for step in (ours.close, process.close, process.join, process.kill):
            self._cleanup.callback(step)
        return process, ours


@pytest.fixture
def stage(transport, fork_server):
    with contextlib.ExitStack() as cleanup:
        yield Stage(transport, cleanup)
