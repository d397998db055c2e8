"""Which path each address takes, and what a bad one raises."""

import contextlib
import errno
import os
import socket

import pytest

import msgxfer
from msgxfer.connection.binding import Binding
from tests.conformance.programs import echo
from tests.support.fixtures import only
from tests.support.namespaces import two_hosts
from tests.support.tasks import assert_all_raise


def has_ipv6():
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind(("::1", 0))
        return True
    return False


HOSTS = [
    "127.0.0.1",
    "localhost",
    pytest.param("[::1]", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")),
]


@pytest.fixture
def deaf_port():
    """A port that is this test's own, on which nobody listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


async def path_taken(address, **options):
    async with msgxfer.connect(address, **options) as ep:
        await ep.send("hello")
        assert await ep.recv() == "hello"
        return ep.transport


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("scheme", "path"), [("", "shm"), ("tcp://", "tcp"), ("shm://", "shm")])
async def test_a_listeners_address_keeps_its_scheme_and_can_be_dialled(scheme, path, host):
    async with msgxfer.listen(f"{scheme}{host}:0", echo) as listener:
        assert listener.port > 0
        assert listener.address.endswith(f":{listener.port}")
        assert listener.address.startswith(scheme) and ("://" in listener.address) == bool(scheme)
        assert await path_taken(listener.address) == path
        assert await path_taken(f"{scheme}{host}:{listener.port}") == path


@pytest.mark.parametrize(
    ("listens", "dials", "path"),
    [("", "tcp://", "tcp"), ("", "shm://", "shm"), ("tcp://", "", "tcp"), ("shm://", "", "shm")],
)
async def test_a_bare_address_gives_way_to_the_end_that_insists(listens, dials, path):
    async with msgxfer.listen(f"{listens}127.0.0.1:0", echo) as listener:
        assert await path_taken(f"{dials}127.0.0.1:{listener.port}") == path


@pytest.mark.parametrize(("listens", "dials"), [("tcp", "shm"), ("shm", "tcp")])
async def test_ends_that_insist_on_different_paths_fail_clearly(listens, dials):
    async with msgxfer.listen(f"{listens}://127.0.0.1:0", echo) as listener:
        with pytest.raises(msgxfer.ConnectError, match=r"shm|shared memory"):
            await path_taken(f"{dials}://127.0.0.1:{listener.port}")
        assert await path_taken(listener.address) == listens


@only("tls")
@pytest.mark.parametrize("host", HOSTS)
async def test_a_bare_address_with_ssl_never_moves_to_shared_memory(transport, host):
    async with msgxfer.listen(f"{host}:0", echo, **transport.listen_options) as listener:
        assert await path_taken(f"{host}:{listener.port}", **transport.connect_options) == "tls"
        with pytest.raises(msgxfer.Error, match=r"(?i)ssl|tls"):
            await path_taken(f"shm://{host}:{listener.port}", **transport.connect_options)


async def test_each_end_knows_both_addresses(link):
    listener = await link.listen()
    client, server = await link.connect(listener.address), await link.accept(listener)
    place = listener.address.partition("://")[2]
    client.abort()  # they outlast the connection
    assert client.peer_address.endswith(place) and server.local_address.endswith(place)
    assert isinstance(client.local_address, str) and isinstance(server.peer_address, str)
    if not listener.address.startswith("unix"):
        assert client.local_address == server.peer_address != server.local_address


@pytest.mark.parametrize("scheme", ["", "tcp://", "shm://"])
async def test_a_listener_binds_only_the_address_it_was_given(scheme):
    async with msgxfer.listen(f"{scheme}127.0.0.1:0") as listener:
        with socket.socket() as neighbour:
            neighbour.bind(("127.0.0.2", listener.port))  # a wildcard would have taken this


@pytest.mark.parametrize(
    "spell",
    [
        lambda port: ("127.0.0.1", port),
        lambda port: ("localhost", str(port)),
        lambda port: f"TCP://127.0.0.1:{port}",
        lambda port: f"tcp://127.0.0.1:{port}/",
        lambda port: f"127.0.0.1:{port}\n",
        lambda port: f" tcp://127.0.0.1:{port}\r\n",
    ],
)
async def test_addresses_as_people_type_and_save_them(spell):
    async with msgxfer.listen(spell(0), echo) as listener:
        assert await path_taken(spell(listener.port)) in ("shm", "tcp")


@pytest.mark.parametrize("token", ["\n", b"\r\n", " "])
def test_a_blank_token_is_no_secret(token):
    with pytest.raises(ValueError, match="blank"):
        msgxfer.connect("127.0.0.1:1", token=token)


async def test_a_free_port_that_is_taken_at_the_hosts_other_address(monkeypatch):
    both = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (f"127.0.0.{n}", 0)) for n in (1, 2)]
    bind, taken = Binding._bind, []

    def bind_beside_a_squatter(self, family, name):
        if name[1] and not taken:
            taken.append(socket.create_server(name))
        return bind(self, family, name)

    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda *_, **__: both)
        patch.setattr(Binding, "_bind", bind_beside_a_squatter)
        listener = msgxfer.listen("twofold:0", echo)
    with taken[0]:
        async with listener:
            assert listener.port != taken[0].getsockname()[1]
            assert await path_taken(f"tcp://127.0.0.2:{listener.port}") == "tcp"


async def listen_everywhere(parent, ip):
    async with msgxfer.listen("tcp://*:0", echo, token="t") as listener:
        hosts = [ip, "127.0.0.1", *["[::1]"] * has_ipv6()]
        addresses = [listener.address, *(f"{host}:{listener.port}" for host in hosts)]
        return {await path_taken(address, token="t") for address in addresses}


@pytest.mark.usefixtures("fork_server")
async def test_a_star_listens_on_every_address():
    with two_hosts() as (host, _):
        child = host.child(listen_everywhere, host.ip)
        try:
            assert await child.hear() == {"tcp"}
        finally:
            child.dispose()
    with pytest.raises(msgxfer.AddressError, match="is for listen"):
        msgxfer.connect("*:5000")


MALFORMED = [
    "",
    "127.0.0.1",
    "127.0.0.1:",
    "127.0.0.1:http2",
    "127.0.0.1:-1",
    "127.0.0.1:65536",
    "127.0.0.1:{port}/path",
    "127.0.0.1:{port}:{port}",
    "::1:{port}",
    "[::1:{port}",
    "[::1]",
    "tcp://",
    "tcp://127.0.0.1",
    "carrier-pigeon://127.0.0.1:{port}",
    "unix://",
    "unix:///nul\0inside",
    "shm://",
    "shm:///folder/",
    "shm://relative/app.sock",
    "tcp:///run/app.sock",
    "127.0.0.1\0:{port}",
]


@pytest.mark.parametrize("template", MALFORMED, ids=ascii)
async def test_a_malformed_address_is_named_at_once(template, deaf_port):
    address = template.format(port=deaf_port)
    with pytest.raises(msgxfer.AddressError) as listening:
        msgxfer.listen(address)
    with pytest.raises(msgxfer.AddressError) as connecting:
        await msgxfer.connect(address)
    for caught in (listening, connecting):
        assert address.partition("\0")[0] in str(caught.value)


async def test_an_address_that_isnt_a_string(deaf_port):
    for address in [None, deaf_port, (deaf_port, "127.0.0.1"), ("127.0.0.1",)]:
        with pytest.raises((msgxfer.AddressError, TypeError), match=r"host:port|str"):
            await msgxfer.connect(address)


async def test_an_address_in_use(link):
    listener = await link.listen(echo)
    with pytest.raises(msgxfer.ListenError, match="in use") as caught:
        msgxfer.listen(listener.address)
    assert caught.value.errno == errno.EADDRINUSE
    assert listener.address.partition("://")[2] in str(caught.value)
    assert await path_taken(listener.address, **link.transport.connect_options)


@pytest.mark.parametrize("scheme", ["", "tcp://", "shm://"])
async def test_nobody_listening(scheme, deaf_port):
    with pytest.raises(msgxfer.ConnectError, match=r"(?i)refused") as caught:
        await msgxfer.connect(f"{scheme}127.0.0.1:{deaf_port}", connect_timeout=1000)
    assert f"127.0.0.1:{deaf_port}" in str(caught.value)


async def test_unix_paths_that_cant_work(transport_directory):
    missing = f"unix://{transport_directory}/no/such.sock"
    with pytest.raises(msgxfer.ListenError, match=r"no/such\.sock") as caught:
        msgxfer.listen(missing)
    assert caught.value.errno == errno.ENOENT
    with pytest.raises(msgxfer.ConnectError, match=r"no/such\.sock"):
        await msgxfer.connect(missing)
    too_long = f"unix://{transport_directory}/{'x' * 200}"
    with pytest.raises((msgxfer.AddressError, msgxfer.ListenError), match="long"):
        msgxfer.listen(too_long)
    await assert_all_raise((msgxfer.AddressError, msgxfer.ConnectError), path_taken(too_long))


async def test_a_unix_listener_removes_its_socket_and_no_other_file(transport_directory):
    path = transport_directory / f"{os.urandom(4).hex()}.sock"
    async with msgxfer.listen(f"unix://{path}") as listener:
        assert listener.address == f"unix://{path}" and path.is_socket()
    assert not path.exists()
    path.write_text("precious")
    with pytest.raises(msgxfer.ListenError):
        msgxfer.listen(f"unix://{path}")
    assert path.read_text() == "precious"
