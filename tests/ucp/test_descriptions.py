"""The calls that only describe."""

import contextlib
import os

import pytest

import msgxfer
from msgxfer import ucp
from tests.gpu.harness import open_gpu
from tests.support import commands


def output_of(script):
    return commands.output_of(commands.run("-c", script))


async def _echo(ep, parent):
    await ep.send(2 * await ep.recv_obj())
    await parent.hear()


async def test_an_endpoint_describes_its_own_connection(peer, request):
    transport = request.node.callspec.params["peer"]
    ep, _ = await peer(_echo)
    await ep.send(bytes(5))
    await ep.recv_obj()
    head, *facts = ep.ucx_info().split("\n  ")
    assert head.count("127.0.0.1:") == 2
    assert facts == [
        f"transport: {transport}",
        "state: open",
        "messages sent: 1 (5 bytes)",
        "messages received: 1 (10 bytes)",
    ]
    assert transport in ucp.get_active_transports()
    ep.abort()
    assert "state: closed" in ep.ucx_info()


@pytest.mark.parametrize(("transport", "tls"), [("auto", "shm,tcp"), ("shm",) * 2, ("tcp",) * 2])
def test_without_ucx_nothing_of_ucx_is_claimed(monkeypatch, transport, tls):
    monkeypatch.setenv("MSGXFER_TRANSPORT", transport)
    monkeypatch.setenv("UCX_TLS", "rc")
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_0:1")
    ucp.init({"TLS": "cuda_ipc", "SEG_SIZE": "3M"}, connect_timeout=2.5)
    monkeypatch.setenv("MSGXFER_TRANSPORT", "ucx")  # Too late to have an effect.
    assert ucp.get_config() == {
        "TLS": tls,
        "NET_DEVICES": "lo",
        "MSGXFER_TRANSPORT": transport,
        "UCXPY_CONNECT_TIMEOUT": "2.5",
    }
    assert ucp.get_active_transports() == set(tls.split(","))
    assert (ucp.get_ucx_version(), ucp.__ucx_version__) == ((0, 0, 0), "0.0.0")
    assert ucp.get_ucp_context_info().startswith(f"msgxfer {msgxfer.__version__}, without UCX\n")
    assert f"TLS={tls}\n" in ucp.get_ucp_context_info()


def test_with_ucx_its_version_and_settings_are_given(monkeypatch):
    monkeypatch.setenv("MSGXFER_TRANSPORT", "ucx")
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.delenv("UCXPY_IFNAME")
    version = output_of("import ucxx; print(ucxx.__ucx_version__)").strip()
    script = (
        "import os; from msgxfer import ucp; before = dict(os.environ)\n"
        "print(ucp.__ucx_version__, *sorted(ucp.get_active_transports()), os.environ == before)\n"
        "print(ucp.get_ucp_context_info())"
    )
    assert output_of(script).splitlines()[:4] == [
        f"{version} tcp ucx True",
        f"msgxfer {msgxfer.__version__}, with UCX {version}",
        "  TLS=tcp,self",
        "  NET_DEVICES=lo",
    ]


@pytest.mark.parametrize(
    ("transport", "missing", "answer"),
    [
        ("auto", "msgxfer.transports.shm._ring", "{'tcp'}"),
        ("shm", "msgxfer.transports.shm._ring", "shared memory can't be had"),
        ("ucx", "ucxx", "needs ucxx"),
    ],
)
def test_a_transport_that_is_missing_is_not_claimed(monkeypatch, transport, missing, answer):
    monkeypatch.setenv("MSGXFER_TRANSPORT", transport)
    script = (
        f"import sys; sys.modules[{missing!r}] = None\n"
        "from msgxfer import ucp\n"
        "try: print(ucp.get_active_transports())\n"
        "except ucp.exceptions.UCXError as error: print(error)"
    )
    assert answer in output_of(script)


async def test_describing_sets_up_nothing_and_keeps_the_token_secret(monkeypatch):
    monkeypatch.setenv("MSGXFER_TOKEN", "hunter2")
    monkeypatch.delenv("UCXPY_IFNAME")
    assert ucp.get_config()["NET_DEVICES"] == "all"
    assert "hunter2" not in ucp.get_ucp_context_info() + ucp.get_ucp_worker_info()
    ucp.init(connect_timeout=9)
    assert ucp.get_config()["UCXPY_CONNECT_TIMEOUT"] == "9"


async def test_the_worker_is_described_by_what_is_open(pair):
    client, server = pair
    with contextlib.closing(ucp.create_listener(print)) as listener:
        head, *users = ucp.get_ucp_worker_info().split("\n  ")
        assert f"process {os.getpid()}," in head
        assert set(users) == {repr(client), repr(server), repr(listener)}
    client.abort()
    server.abort()
    assert ucp.get_ucp_worker_info().endswith(": 0")


async def test_cuda_support_needs_a_gpu(pair, monkeypatch):
    with open_gpu(False):
        assert pair[0].cuda_support() is True
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = "from msgxfer.ucp import Endpoint; print(Endpoint.cuda_support())"
    assert output_of(script) == "False\n"
    assert output_of(f"import sys; sys.modules['cupy'] = None; {script}") == "False\n"


def test_the_version_is_msgxfers():
    assert ucp.__version__ == msgxfer.__version__
    assert not hasattr(ucp, "__other_version__")
