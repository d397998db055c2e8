"""An install without the compiled core warns once, and only when that costs something."""

import asyncio
import json
import subprocess
import sys

import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.support.fixtures import one_loop
from tests.support.namespaces import two_hosts
from tests.support.transports import server_context
from tests.support.uncompiled import copy_tree, run_python

pytestmark = one_loop

CLIENT = """
import json, ssl, sys
from msgxfer import sync
options = {"ssl": ssl.create_default_context(cafile=sys.argv[2])} if sys.argv[2:] else {}
for address in json.loads(sys.argv[1]):
    with sync.connect(address, **options) as ep:
        ep.send(ep.transport)
        print(ep.recv())
"""

BOTH = """
import sys
from msgxfer import sync
with sync.listen(sys.argv[1] + "127.0.0.1:0", lambda ep: list(ep)) as listener:
    for _ in range(3):
        with sync.connect(f"{sys.argv[2]}127.0.0.1:{listener.port}") as ep:
            print(ep.transport)
"""

LISTENER = """
from msgxfer import sync
with sync.listen("*:5000", token="secret") as listener, listener.accept(timeout=30) as ep:
    print(ep.transport, list(ep))
"""

CALLER = """
import sys
from msgxfer import sync
sync.connect(sys.argv[1] + ":5000", token="secret", retry_for=30).close()
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    copy = tmp_path_factory.mktemp("bare")
    copy_tree(copy, without_core=True)
    return copy


async def run(bare, *arguments):
    """The transports that it used, and what it logged."""
    result = await asyncio.to_thread(run_python, bare, "-W", "error", "-c", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout.split(), result.stderr.splitlines()


async def test_it_warns_once_with_the_remedy(bare):
    async with msgxfer.listen("127.0.0.1:0", echo) as listener:
        transports, [warning] = await run(bare, CLIENT, json.dumps([listener.address] * 3))
    assert transports == ["tcp"] * 3
    assert "compiled core is missing" in warning and "C compiler" in warning
    assert "`msgxfer info`" in warning


async def test_it_warns_when_the_peer_has_the_same_install(bare):
    transports, [warning] = await run(bare, BOTH, "", "")
    assert transports == ["tcp"] * 3 and "compiled core is missing" in warning


@pytest.mark.parametrize("schemes", [("tcp://", ""), ("", "tcp://")])
async def test_tcp_that_either_side_asks_for_is_no_loss(bare, schemes):
    assert await run(bare, BOTH, *schemes) == (["tcp"] * 3, [])


async def test_tls_is_no_loss(bare, transport_directory):
    pytest.importorskip("trustme")
    async with msgxfer.listen("127.0.0.1:0", echo, ssl=server_context(transport_directory)) as one:
        arguments = json.dumps([one.address]), transport_directory / "authority.pem"
        assert await run(bare, CLIENT, *arguments) == (["tls"], [])


@pytest.mark.parametrize("is_one_host", [True, False])
async def test_another_host_is_no_loss(bare, is_one_host):
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)

    def start(host, *arguments):
        command = host.command(sys.executable, "-c", *arguments)
        return subprocess.Popen(command, cwd=bare, text=True, **pipes)

    with (
        two_hosts() as (here, there),
        start(here, LISTENER) as listener,
        start(here if is_one_host else there, CALLER, here.ip) as caller,
    ):
        outputs = listener.communicate(), caller.communicate()
    assert outputs[0][0] == "tcp []\n", outputs
    assert ["compiled core is missing" in log for _, log in outputs] == [is_one_host] * 2
