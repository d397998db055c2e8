"""Blocking connections on every transport, threads and processes, all ended after the test."""

import contextlib
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from msgxfer import sync


class Links:
    def __init__(self, transport, cleanup):
        self.transport = transport
        self._cleanup = cleanup

    def listen(self, handler=None, **options):
        options = self.transport.listen_options | options
        listener = sync.listen(self.transport.new_address(), handler, **options)
        return self._cleanup.enter_context(listener)

    def connect(self, address, **options):
        return self._own(sync.connect(address, **self.transport.connect_options | options))

    def accept(self, listener):
        return self._own(listener.accept(timeout=30))

    def pair(self, **options):
        listener = self.listen(**options)
        return self.connect(listener.address, **options), self.accept(listener)

    def peer(self, program, *args, **options):
        """Return an endpoint, and the process that runs `program(ep, *args)` as its peer."""
        listener = self.listen(**options)
        arguments = self.transport, listener.address, options, program, args
        process = multiprocessing.get_context("forkserver").Process(None, _run, None, arguments)
        process.start()
        for step in (process.close, process.join, process.kill):
            self._cleanup.callback(step)
        return self.accept(listener), process

    def _own(self, ep):
        self._cleanup.callback(ep.abort)
        return ep


def _run(transport, address, options, program, args):
    with sync.connect(address, **transport.connect_options | options) as ep:
        program(ep, *args)


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def links(transport, fork_server, threads):
    with contextlib.ExitStack() as cleanup:
        yield Links(transport, cleanup)


@pytest.fixture
def ends(links):
    return links.pair()
