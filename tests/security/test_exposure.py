"""Listening beyond loopback. Each listener here is in a namespace that nothing else can reach."""

import errno
import logging
import logging.handlers
import ssl

import pytest

import msgxfer
from tests.support.fixtures import only
from tests.support.namespaces import two_hosts
from tests.support.transports import server_context

pytestmark = only("tls")


async def try_listening(parent, address, options):
    """Return the warnings, or the error."""
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("msgxfer").addHandler(log)
    if "ssl" in options:
        directory, verify_mode = options["ssl"]
        options["ssl"] = server_context(directory)
        options["ssl"].verify_mode = verify_mode
    try:
        await msgxfer.listen(address, **options).close()
    except msgxfer.ListenError as error:
        await msgxfer.listen(address, token="so the port was let go").close()
        return error
    return [entry.getMessage() for entry in log.buffer if entry.levelno == logging.WARNING]


@pytest.fixture(scope="module")
def host():
    with two_hosts() as (first, _):
        yield first


@pytest.fixture
def outcome(host, link):
    async def run(address, **options):
        child = host.child(try_listening, address.format(ip=host.ip), options)
        try:
            return await child.hear()
        finally:
            child.dispose()

    return run


@pytest.mark.parametrize("address", ["0.0.0.0:7000", "tcp://{ip}:7000", "shm://{ip}:7000"])
async def test_with_neither_token_nor_tls_it_refuses_pickle(outcome, address):
    assert await outcome(address) == await outcome(address, allow_anyone=True) == []
    error = await outcome(address, allow_pickle=True)
    assert error.errno == errno.EACCES and "allow_pickle" in str(error)


@pytest.mark.parametrize("address", ["127.0.0.1:7000", "127.8.9.1:7000", "localhost:7000"])
async def test_loopback_is_quiet(outcome, address):
    assert await outcome(address, allow_pickle=True) == []


async def test_a_token_or_client_certificates_are_enough(outcome, transport):
    for guard in ({"token": "secret"}, {"ssl": (transport.directory, ssl.CERT_REQUIRED)}):
        assert await outcome("0.0.0.0:7000", allow_pickle=True, **guard) == []


@pytest.mark.parametrize("verify_mode", [ssl.CERT_NONE, ssl.CERT_OPTIONAL])
async def test_pickle_with_tls_that_lets_anyone_in_is_warned_of(outcome, transport, verify_mode):
    tls = (transport.directory, verify_mode)
    assert await outcome("0.0.0.0:7000", ssl=tls) == []
    [warning] = await outcome("0.0.0.0:7000", ssl=tls, allow_pickle=True, allow_anyone=True)
    assert "can run code" in warning
