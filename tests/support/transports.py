"""The transports and event loops under test, and how to reach each."""

import asyncio
import functools
import importlib
import os
import ssl
import uuid
from dataclasses import dataclass
from pathlib import Path

import msgxfer
from tests.support import blocking

os.environ["UCX_NET_DEVICES"] = "lo"

ADDRESSES = {
    "shm": "shm://127.0.0.1:0",
    "tcp": "tcp://127.0.0.1:0",
    "unix": "unix://{directory}/{unique}.sock",
    "tls": "tcp://127.0.0.1:0",
    "ucx": "ucx://127.0.0.1:0",
}
"""What to listen on, by the value of `ep.transport`. A new row runs every test on it."""

PACKAGES = {"tls": "trustme", "ucx": "ucxx"}
"""What a transport's tests need, and the GPU suite can do without."""

LOOPS = {
    "asyncio": asyncio.SelectorEventLoop,
    "uvloop": lambda: importlib.import_module("uvloop").new_event_loop(),
}


def write_certificates(directory):
    """Make an authority, and a certificate from it for this machine's loopback names."""
    authority = importlib.import_module("trustme").CA()
    authority.cert_pem.write_to_path(directory / "authority.pem")
    certificate = authority.issue_cert("127.0.0.1", "::1", "localhost")
    certificate.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")


@functools.cache
def server_context(directory):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem")
    return context


@functools.cache
def client_context(directory):
    return ssl.create_default_context(cafile=directory / "authority.pem")


@dataclass(frozen=True)
class Transport:
    """The arguments that select one transport. It can be handed to another process."""

    name: str
    directory: Path
    """Holds the certificates and the Unix sockets."""
    blocking_sides: tuple[str, ...] = ()
    """Which of "client" and "server" use `msgxfer.sync`."""
    form: str | None = None
    """What to listen on, if not the row of `ADDRESSES`."""

    def listen(self, handler=None, **options):
        api = blocking if "server" in self.blocking_sides else msgxfer
        return api.listen(self.new_address(), handler, **self.listen_options | options)

    def connect(self, address, **options):
        options = self.connect_options | options
        if "client" not in self.blocking_sides:
            return msgxfer.connect(address, **options)
        # Between two blocking ends the calls are ordinary ones, and otherwise they have timeouts.
        return blocking.connect(
            address, with_timeouts="server" not in self.blocking_sides, **options
        )

    def new_address(self):
        form = self.form or ADDRESSES[self.name]
        return form.format(directory=self.directory, unique=uuid.uuid4().hex[:8])

    @property
    def listen_options(self):
        return {"ssl": server_context(self.directory)} if self.name == "tls" else {}

    @property
    def connect_options(self):
        return {"ssl": client_context(self.directory)} if self.name == "tls" else {}
