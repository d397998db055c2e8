"""Setting up, addresses, what is tied to UCX, and whole programs."""

import asyncio
import contextlib
import socket
from pathlib import Path

import pytest

from msgxfer import ucp
from msgxfer.ucp import exceptions
from tests.docs.pages import blocks
from tests.support import commands
from tests.support.namespaces import two_hosts

DOCS = Path(__file__).parents[2] / "docs" / "ucx.md"

OLD_STYLE_PROGRAM = """
import asyncio
from msgxfer import ucp

async def echo(ep):
    while True:
        await ep.am_send(await ep.am_recv())

loop = asyncio.new_event_loop()
asyncio.set_event_loop(loop)
listener = ucp.create_listener(echo)
ep = loop.run_until_complete(ucp.create_endpoint("127.0.0.1", listener.port))
loop.run_until_complete(ep.am_send(b"echo"))
print(loop.run_until_complete(ep.am_recv()).decode())
"""


def test_the_exception_tree():
    bases = {
        name: kind.__base__.__name__ for name, kind in vars(exceptions).items() if "UCX" in name
    }
    direct = "Error CloseError Canceled ConnectionReset MsgTruncated NotConnected Unreachable"
    assert bases == {
        "UCXBaseException": "Exception",
        "UCXConfigError": "UCXError",
        **{f"UCX{name}": "UCXBaseException" for name in direct.split()},
    }


def test_importing_is_light():
    script = (
        "import sys, msgxfer; assert 'msgxfer.ucp' not in sys.modules\n"
        "from msgxfer import ucp; ucp.exceptions.UCXError\n"
        "print({'cupy', 'ucxx', 'torch', 'dask', 'distributed'} & set(sys.modules))"
    )
    assert commands.output_of(commands.run("-c", script)) == "set()\n"


def test_a_program_that_makes_its_listener_before_its_loop_runs_and_closes_nothing():
    assert commands.output_of(commands.run("-c", OLD_STYLE_PROGRAM)) == "echo\n"


def test_the_program_in_the_docs():
    [program] = [code for code in blocks(DOCS, "python") if "import ucp" in code]
    assert commands.output_of(commands.run("-W", "error", "-c", program)) == "[0 2 4 6]\n"


def test_init_and_reset(caplog):
    ucp.init()
    with pytest.raises(RuntimeError, match="already"):
        ucp.init()
    ucp.reset()
    assert not caplog.text
    ucp.init({"TLS": "tcp"}, env_takes_precedence=True, blocking_progress_mode=False)
    assert "ignores UCX's options (TLS)" in caplog.text


async def test_any_first_call_initiates_and_reset_needs_everything_closed():
    with contextlib.closing(ucp.create_listener(print)) as listener:
        with pytest.raises(RuntimeError, match="already"):
            ucp.init()
        with pytest.raises(exceptions.UCXError, match=f"not all .* closed.*:{listener.port}"):
            ucp.reset()


@pytest.mark.parametrize("name", ["UCXPY_CONNECT_TIMEOUT", "MSGXFER_TRANSPORT"])
def test_a_malformed_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "soon")
    with pytest.raises(exceptions.UCXConfigError, match=f"{name} must be .*'soon'"):
        ucp.init()


async def test_connect_timeout():
    ucp.init(connect_timeout=0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(exceptions.UCXNotConnected, match=r"timed out after 0\.1 s"),
    ):
        await ucp.create_endpoint(*silent.getsockname())


async def test_the_token_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("MSGXFER_TOKEN", "right")
    with contextlib.closing(ucp.create_listener(print)) as listener:
        with pytest.raises(exceptions.UCXError):
            ucp.reset()
        monkeypatch.setenv("MSGXFER_TOKEN", "wrong")
        with pytest.raises(exceptions.UCXNotConnected, match="token"):
            await ucp.create_endpoint("127.0.0.1", listener.port)


def test_get_address(monkeypatch):
    assert ucp.get_address() == "127.0.0.1"
    monkeypatch.setenv("UCXPY_IFNAME", "missing0")
    assert ucp.get_address("lo") == "127.0.0.1"
    with pytest.raises(OSError, match=r"'missing0' has no IPv4 address.*\blo\b"):
        ucp.get_address()


async def _serve_on_all_interfaces(parent):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("UCXPY_IFNAME", raising=False)
        patch.setenv("MSGXFER_ALLOW_ANYONE", "1")
        listener = ucp.create_listener(lambda ep: ep.send_obj(b"hello"))
        parent.tell((listener.ip, ucp.get_address(), listener.port))
    await parent.hear()


async def _fetch(parent, ip, port):
    try:
        return await (await ucp.create_endpoint(ip, port)).recv_obj()
    except exceptions.UCXUnreachable:
        return "unreachable"


async def test_between_two_hosts(fork_server):
    with two_hosts() as (first, second), contextlib.ExitStack() as children:

        async def first_word(host, *program):
            child = host.child(*program)
            children.callback(child.dispose)
            return await child.hear()

        bound, ip, port = await first_word(first, _serve_on_all_interfaces)
        assert (bound, ip) == ("0.0.0.0", first.ip)
        assert await first_word(second, _fetch, ip, port) == b"hello"
        assert await first_word(first, _fetch, "127.0.0.1", port) == b"hello"
        second.vanish()
        assert await first_word(second, _fetch, ip, port) == "unreachable"


async def test_what_is_tied_to_ucx_says_so(pair):
    ep, _ = pair
    for call in (
        *(ucp.get_worker_address, ucp.get_ucp_worker),
        *(ep.get_ucp_endpoint, ep.get_ucp_worker),
        lambda: ucp.create_endpoint_from_worker_address(b""),
        lambda: ep.send(b"", tag=1, force_tag=True),
        lambda: ep.recv(bytearray(), tag=1, force_tag=True),
    ):
        with pytest.raises(exceptions.UCXError, match=r"is tied to UCX itself.*: \w+"):
            await asyncio.ensure_future(call())
