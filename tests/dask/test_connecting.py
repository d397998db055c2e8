"""Addresses, listeners, retries, configuration and `Security`."""

import asyncio
import contextlib
import errno

import dask
import psutil
import pytest
from distributed import Security
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.addressing import (
    get_address_host,
    get_address_host_port,
    get_local_address_for,
    resolve_address,
)
from distributed.comm.core import FatalCommClosedError
from distributed.comm.registry import get_backend

import msgxfer
from tests.dask.support import carry, connected, open_comms
from tests.support import commands
from tests.support.namespaces import two_hosts
from tests.support.processes import Child
from tests.support.tasks import assert_waiting, cancel, start, turns, until

ANY_PORT = "msgxfer://127.0.0.1:0"


def hang_up(comm):
    comm.abort()


@pytest.fixture(scope="module")
def security():
    return Security.temporary()


@pytest.mark.parametrize("scheme", ["msgxfer", "msgxfer-ucx"])
def test_addresses(scheme):
    assert get_address_host(f"{scheme}://node:1") == get_address_host(f"{scheme}://node") == "node"
    assert get_address_host_port(f"{scheme}://[::1]:80") == ("::1", 80)
    assert resolve_address(f"{scheme}://localhost:80") == f"{scheme}://127.0.0.1:80"
    assert get_local_address_for(f"{scheme}://localhost:80") == f"{scheme}://127.0.0.1"
    with pytest.raises(ValueError, match="brackets"):
        get_address_host(f"{scheme}://::1:80")


def test_dask_finds_the_backend_with_no_import():
    script = "from distributed.comm import resolve_address as r; print(r('msgxfer://localhost:1'))"
    assert commands.output_of(commands.run("-c", script)) == "msgxfer://127.0.0.1:1\n"


@pytest.mark.parametrize("location", ["127.0.0.1", "127.0.0.1:0", "localhost"])
async def test_a_listeners_addresses(location):
    listener = listen(f"msgxfer://{location}", hang_up, handshake_overrides={}, unknown=1)
    with pytest.raises(ValueError, match="started"):
        _ = listener.listen_address
    async with listener:
        host, port = listener.get_host_port()
        assert listener.prefix == "msgxfer://"
        assert listener.listen_address == listener.contact_address == f"msgxfer://{host}:{port}"
        assert host == "127.0.0.1"
        comm = await connect(f"msgxfer://localhost:{port}", extra_conn_args={})
        assert comm.peer_address == f"msgxfer://localhost:{port}"
        await comm.close()


async def test_a_taken_port_is_eaddrinuse():
    async with listen(ANY_PORT, hang_up) as first:
        with pytest.raises(OSError) as caught:
            await listen(first.listen_address, hang_up)
    assert caught.value.errno == errno.EADDRINUSE


async def test_connecting_is_retried_until_the_listener_is_up():
    async with listen(ANY_PORT, hang_up) as listener:
        address = listener.listen_address
    listener.stop()
    connecting = await start(connect(address))
    await assert_waiting(connecting, seconds=0.1)
    async with listen(address, hang_up):
        (await connecting).abort()


async def test_connecting_times_out_and_says_why():
    with commands.refusing_address() as address:
        with pytest.raises(OSError, match="Timed out"):
            await connect(f"msgxfer://{address}", timeout=0.3)
        # Dask reports its last attempt's error, and that attempt may have had no time left.
        with pytest.raises(OSError, match="nobody is listening"):
            await get_backend("msgxfer").get_connector().connect(address)


@pytest.mark.parametrize("interruption", ["stop", "cancel"])
async def test_an_interruption_at_any_turn_leaves_nothing_hanging(interruption, caplog):
    for count in range(30):
        async with listen(ANY_PORT, hang_up) as listener:
            connecting = await start(connect(listener.listen_address, timeout=0.05))
            await turns(count)
            if interruption == "stop":
                listener.stop()
                listener.abort_handshaking_comms()
            else:
                connecting.cancel()
            await asyncio.wait([connecting])
        if not connecting.cancelled():
            with contextlib.suppress(OSError):
                connecting.result().abort()
    await until(lambda: not open_comms())
    assert "dangling" not in caplog.text


async def test_a_failing_handler_is_logged_and_the_listener_goes_on(caplog):
    async def handler(comm):
        await comm.write("hello")
        await comm.close()
        raise ZeroDivisionError

    async with listen(ANY_PORT, handler) as listener:
        for _ in range(2):
            comm = await connect(listener.listen_address)
            assert await comm.read() == "hello"
            await comm.close()
        await until(lambda: "ZeroDivisionError" in caplog.text)


async def _listen_with_a_blocked_loop(parent):
    accepted = asyncio.Queue()
    async with listen(ANY_PORT, accepted.put) as listener:
        parent.tell(listener.contact_address)
        parent.block()
        comm = await accepted.get()
        await comm.write(comm.peer_address)
        await comm.close()


@pytest.mark.parametrize("outcome", ["wakes", "dies", "cancel"])
async def test_a_peer_whose_loop_is_blocked_outlasts_the_timeout(fork_server, outcome):
    child = Child(_listen_with_a_blocked_loop)
    try:
        connecting = await start(connect(await child.hear(), timeout=1))
        await assert_waiting(connecting, seconds=1.2)
        if outcome == "wakes":
            child.tell()
            comm = await connecting
            assert await comm.read() == comm.local_address == comm.local_info["address"]
            await comm.close()
        elif outcome == "dies":
            child.kill()
            with pytest.raises(CommClosedError):
                await connecting
        else:
            assert await cancel(connecting)
        assert not open_comms()
    finally:
        child.dispose()


async def test_options_come_from_dasks_configuration(monkeypatch):
    given = []
    real_connect = msgxfer.connect
    monkeypatch.setattr(
        msgxfer,
        "connect",
        lambda to, **options: given.append(options) or real_connect(to, **options),
    )
    environment = {
        "DASK_DISTRIBUTED__COMM__MSGXFER__TOKEN": "1234",
        "DASK_DISTRIBUTED__COMM__MSGXFER__MAX_BUFFERED": "2MiB",
        "DASK_DISTRIBUTED__COMM__MSGXFER__SPIN": "20us",
    }
    section = dask.config.collect_env(environment)["distributed"]["comm"]["msgxfer"]
    with dask.config.set(
        {"distributed.comm.msgxfer": section, "distributed.comm.timeouts.tcp": "2 minutes"}
    ):
        async with connected():
            pass
    expected = {"token": "1234", "max_buffered": 2**21, "spin": 20e-6, "peer_timeout": 120}
    assert {name: given[0][name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ({"max-bufered": 1}, "msgxfer.max-bufered is unknown: the keys are .*max-buffered"),
        ({"allow-pickle": True}, "is unknown"),
        ({"max-buffered": "lots"}, "msgxfer.max-buffered can't be 'lots'"),
        ({"peer-timeout": "5 fortnights"}, "msgxfer.peer-timeout can't be"),
        ({"transport": "udp"}, "one of auto, shm, tcp"),
        ({"spin": "5s"}, "spin must be"),
    ],
)
async def test_a_bad_setting_is_named_at_once(configure, setting, complaint):
    configure(setting)
    with pytest.raises(ValueError, match=complaint):
        await listen(ANY_PORT, hang_up)
    with commands.refusing_address() as address, pytest.raises(ValueError, match=complaint):
        await connect(f"msgxfer://{address}")


async def test_a_token_that_was_read_as_a_decimal_is_named_but_not_shown(configure):
    configure(token=12e34)
    with pytest.raises(ValueError, match=r"msgxfer\.token was read as float.*quotes") as caught:
        await listen(ANY_PORT, hang_up)
    assert "e+35" not in str(caught.value)


@pytest.mark.parametrize("typed", ["0x1f2e", "7_982", "+7982", "1234", "'0x1f2e'"])
async def test_a_token_from_the_environment_is_used_as_typed_or_refused(
    configure, monkeypatch, typed
):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__MSGXFER__TOKEN", typed)
    configure(dask.config.collect_env()["distributed"]["comm"]["msgxfer"])
    if typed in ("1234", "'0x1f2e'"):
        async with listen(ANY_PORT, hang_up) as listener:
            address = listener.listen_address.removeprefix("msgxfer://")
            (await msgxfer.connect(address, token=typed.strip("'"))).abort()
    else:
        with pytest.raises(ValueError, match=r"msgxfer\.token was read as int.*quotes") as caught:
            await listen(ANY_PORT, hang_up)
        assert "7982" not in str(caught.value)


@pytest.mark.parametrize("typed", ["None", "null", "NONE", ""])
async def test_a_token_that_dask_reads_as_nothing_is_refused(configure, monkeypatch, typed):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__MSGXFER__TOKEN", typed)
    configure(dask.config.collect_env()["distributed"]["comm"]["msgxfer"])
    with pytest.raises(ValueError, match=r"(?i)token.*give a secret"):
        await listen(ANY_PORT, hang_up)


async def test_a_wrong_token_is_fatal(configure):
    configure(token="right")
    async with listen(ANY_PORT, hang_up) as listener:
        configure(token="wrong")
        with pytest.raises(FatalCommClosedError, match="token"):
            await connect(listener.listen_address)


async def test_a_transport_that_cannot_be_had_is_fatal(configure):
    configure(transport="tcp")
    async with listen(ANY_PORT, hang_up) as listener:
        configure(transport="shm")
        with pytest.raises(FatalCommClosedError, match="shared memory"):
            await connect(listener.listen_address, timeout=2)


async def test_security_gives_tls(security):
    async with connected(
        listen_args=security.get_listen_args("scheduler"),
        connect_args=security.get_connection_args("client"),
    ) as (client, server):
        assert client.transport == server.transport == "tls"
        assert await carry(client, server, "secret") == "secret"


@pytest.mark.parametrize("theirs", ["tls", "tcp"])
async def test_extra_info_is_as_on_dasks_own_protocols(security, theirs):
    arguments = {}
    if theirs == "tls":
        arguments["listen_args"] = security.get_listen_args("scheduler")
        arguments["connect_args"] = security.get_connection_args("client")
    async with connected(theirs, **arguments) as comms:
        expected = [comm.extra_info for comm in comms]
    async with connected(**arguments) as comms:
        assert [comm.extra_info for comm in comms] == expected
    assert [comm.extra_info for comm in comms] == expected


@pytest.mark.parametrize("scheme", ["msgxfer", "tls"])
@pytest.mark.parametrize(
    ("arguments", "sent"),
    [
        ({"server_hostname": "head.example"}, "head.example"),
        ({"server_hostname": ""}, None),
        ({"extra_conn_args": {"server_hostname": "head.example"}}, None),
    ],
)
async def test_server_hostname_is_sent_as_on_tls(security, scheme, arguments, sent):
    listen_args, asked = security.get_listen_args("scheduler"), []
    listen_args["ssl_context"].sni_callback = lambda _, name, __: asked.append(name)
    connect_args = security.get_connection_args("worker") | arguments
    async with connected(scheme, listen_args=listen_args, connect_args=connect_args):
        assert asked == [sent]


@pytest.mark.parametrize("scheme", ["msgxfer", "tcp"])
async def test_server_hostname_is_ignored_without_tls(scheme):
    async with connected(scheme, connect_args={"server_hostname": "head.example"}) as comms:
        assert await carry(*comms, "plain") == "plain"


@pytest.mark.parametrize("scheme", ["msgxfer", "msgxfer-ucx"])
async def test_required_encryption_without_certificates_is_an_error(scheme):
    bare = Security(require_encryption=True)
    with pytest.raises(RuntimeError, match="encryption required"):
        listen(f"{scheme}://127.0.0.1:0", hang_up, **bare.get_listen_args("worker"))
    with (
        commands.refusing_address() as address,
        pytest.raises(RuntimeError, match="encryption required"),
    ):
        await connect(f"{scheme}://{address}", **bare.get_connection_args("worker"))


@pytest.mark.parametrize("mismatch", ["plain client", "plain listener", "another authority"])
async def test_security_on_one_side_only_is_fatal(security, mismatch):
    listen_args = {} if mismatch == "plain listener" else security.get_listen_args("worker")
    theirs = Security.temporary() if mismatch == "another authority" else security
    connect_args = {} if mismatch == "plain client" else theirs.get_connection_args("client")
    served = []
    async with listen(ANY_PORT, served.append, **listen_args) as listener:
        with pytest.raises(FatalCommClosedError):
            await connect(listener.listen_address, **connect_args)
    assert not served


async def _listen_without_a_host(parent, ip):
    async with listen("msgxfer://:0", hang_up, default_host=ip) as listener:
        port = listener.get_host_port()[1]
        has_ipv6 = "::1" in [each.address for each in psutil.net_if_addrs()["lo"]]
        for host in [ip, "127.0.0.1", *["[::1]"] * has_ipv6]:
            await (await connect(f"msgxfer://{host}:{port}", timeout=5)).close()
        return port, listener.listen_address, listener.contact_address


async def test_no_host_means_every_interface(fork_server):
    with two_hosts() as (host, _):
        child = host.child(_listen_without_a_host, host.ip)
        try:
            port, *addresses = await child.hear()
        finally:
            child.dispose()
    assert addresses == [f"msgxfer://0.0.0.0:{port}", f"msgxfer://{host.ip}:{port}"]


async def test_a_path_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="needs a host and a port"):
        await listen("msgxfer:///run/dask.sock", hang_up)
    with pytest.raises(ValueError, match="needs a host and a port"):
        await connect("msgxfer:///run/dask.sock")
