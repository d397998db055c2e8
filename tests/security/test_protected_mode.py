"""A listener that authenticates nobody serves only its own host. The hosts are namespaces."""

import logging
import logging.handlers
import os
import ssl
import subprocess
import sys

import pytest

import msgxfer
from msgxfer import sync, ucp
from tests.support.fixtures import only
from tests.support.namespaces import two_hosts
from tests.support.transports import client_context, server_context

pytestmark = only("tls")

PORT = 7000


@pytest.fixture
def hosts():
    with two_hosts() as both:
        yield both


async def listen_and_log(parent, api, options, directory=None):
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("msgxfer").addHandler(log)
    if directory:
        options["ssl"] = server_context(directory)
        options["ssl"].verify_mode = ssl.CERT_OPTIONAL
    listener = {"asyncio": msgxfer, "sync": sync}[api].listen(f"*:{PORT}", **options)
    parent.tell()
    await parent.hear()
    listener.stop()
    return [entry.getMessage() for entry in log.buffer]


async def try_connecting(parent, host, options, directory=None):
    if directory:
        options |= {"ssl": client_context(directory), "server_hostname": "localhost"}
    try:
        (await msgxfer.connect(f"{host}:{PORT}", retry_for=20, **options)).abort()
    except msgxfer.AuthenticationError as error:
        return str(error)
    return "served"


@pytest.mark.parametrize("api", ["asyncio", "sync"])
async def test_another_host_is_refused_with_the_remedy_and_logged_once(hosts, start_on, api):
    here, there = hosts
    here.configure("address add 192.0.2.9/24 dev cable")
    listener = start_on(here, listen_and_log, api, {})
    await listener.hear()
    for _ in range(3):
        refusal = await start_on(there, try_connecting, here.ip, {}).hear()
        assert "token" in refusal and "allow_anyone" in refusal and "..." not in refusal
    for own in ["127.0.0.1", here.ip, "192.0.2.9", "tcp://" + here.ip]:
        assert await start_on(here, try_connecting, own, {}).hear() == "served"
    listener.tell()
    [logged] = await listener.hear()
    assert there.ip in logged and "allow_anyone" in logged


@pytest.mark.parametrize("options", [{"token": "secret"}, {"allow_anyone": True}])
async def test_a_token_or_allow_anyone_opens_it(hosts, start_on, options):
    here, there = hosts
    await start_on(here, listen_and_log, "asyncio", options).hear()
    client = {"token": options.get("token")}
    assert await start_on(there, try_connecting, here.ip, client).hear() == "served"


async def test_tls_that_needs_no_client_certificate_does_not(hosts, start_on, transport):
    here, there = hosts
    await start_on(here, listen_and_log, "asyncio", {}, transport.directory).hear()
    refusal = await start_on(there, try_connecting, here.ip, {}, transport.directory).hear()
    assert "allow_anyone" in refusal


async def listen_with_ucp(parent, environment):
    os.environ.update(environment)
    listener = ucp.create_listener(lambda ep: None, PORT)
    parent.tell()
    await parent.hear()
    listener.close()


async def listen_with_dask(parent, environment):
    import dask.config
    from distributed.comm import listen

    dask.config.refresh(env=environment)
    async with listen(f"msgxfer://0.0.0.0:{PORT}", lambda comm: None):
        parent.tell()
        await parent.hear()


@pytest.mark.parametrize(
    ("program", "variable", "yes"),
    [
        (listen_with_ucp, "MSGXFER_ALLOW_ANYONE", "1"),
        (listen_with_dask, "DASK_DISTRIBUTED__COMM__MSGXFER__ALLOW_ANYONE", "true"),
    ],
)
@pytest.mark.parametrize("is_allowed", [False, True])
async def test_ucp_and_dask(hosts, start_on, program, variable, yes, is_allowed):
    here, there = hosts
    await start_on(here, program, {variable: yes} if is_allowed else {}).hear()
    outcome = await start_on(there, try_connecting, here.ip, {}).hear()
    assert (outcome == "served") == is_allowed


@pytest.mark.parametrize("value", ["", "0", "1"])
async def test_bench(hosts, start_on, value):
    here, there = hosts
    command = here.command(sys.executable, "-m", "msgxfer", "bench", "--listen", f"*:{PORT}")
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(
        command, env=os.environ | {"MSGXFER_ALLOW_ANYONE": value}, **quiet
    ) as server:
        try:
            outcome = await start_on(there, try_connecting, here.ip, {}).hear()
        finally:
            server.kill()
    assert (outcome == "served") == (value == "1")


async def test_allow_anyone_is_only_for_listeners(transport):
    with pytest.raises(TypeError, match="allow_anyone is for listen"):
        msgxfer.connect("127.0.0.1:1", allow_anyone=True)
    with pytest.raises(TypeError, match="True or False"):
        msgxfer.listen("127.0.0.1:0", allow_anyone="no")
