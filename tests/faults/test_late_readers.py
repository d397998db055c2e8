"""A send that has returned arrives, however the sender then leaves and however late the reader."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import msgxfer
from msgxfer import sync
from tests.support.data import KiB, assert_same, pattern
from tests.support.fixtures import one_loop, only
from tests.support.tasks import until

pytestmark = [only("tcp", "tls"), one_loop]

# More than the reader's kernel takes unread, and less than the sender's does.
COUNT, SIZE = 16, 64 * KiB
MESSAGES = [pattern(SIZE, seed) for seed in range(COUNT)]
# With this, the kernel would drop a closed socket within two seconds.
IMPATIENT = {"peer_timeout": 2, "close_timeout": 0.1}

SCRIPT = f"""
import atexit, sys
if sys.argv[2] == "atexit":
    atexit.register(lambda: (ep.send(messages[-1]), ep.close()))
import asyncio, ssl, msgxfer
from msgxfer import sync
from tests.support.data import pattern
address, ending = sys.argv[1:3]
options = {IMPATIENT}
if sys.argv[3:]:
    options["ssl"] = ssl.create_default_context(cafile=sys.argv[3])
messages = [pattern({SIZE}, seed) for seed in range({COUNT})]

async def main():
    ep = await msgxfer.connect(address, **options)
    input()
    for message in messages:
        await ep.send(message)

if ending == "drop":
    asyncio.run(main())
else:
    ep = sync.connect(address, **options)
    input()
    for message in messages[: -1 if ending == "atexit" else None]:
        ep.send(message)
    if ending == "close":
        ep.close()
    elif ending == "sys.exit":
        with ep:
            sys.exit()
"""


async def assert_all_arrive(ep, is_closed):
    # Bytes that reach a closed socket draw a reset. Credit would be such bytes too.
    with contextlib.suppress(msgxfer.EndpointClosed):
        await ep.send("nobody reads this")
    time.sleep(0.05)
    assert_same([await ep.recv() for _ in MESSAGES], MESSAGES)
    with pytest.raises(msgxfer.EndpointClosed if is_closed else msgxfer.ConnectionLost):
        await ep.recv()


def keepers(port):
    """The processes whose input is a socket that is connected to this port."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{port:04X}")}
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if str((process / "fd/0").readlink()) in sockets:
                found.append(process)
    return found


@pytest.mark.parametrize("ending", ["close", "exit", "sys.exit", "drop", "atexit"])
async def test_the_sender_exits_before_the_reader_begins(link, transport, ending):
    listener = await link.listen(max_buffered=2 * COUNT * SIZE)
    authority = [transport.directory / "authority.pem"] if transport.name == "tls" else []
    command = [sys.executable, "-c", SCRIPT, listener.address, ending, *authority]
    pipes = dict.fromkeys(["stdin", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as sender:
        ep = await link.accept(listener)
        assert (sender.communicate(b"\n", 30)[1], sender.returncode) == (b"", 0)
    [keeper] = keepers(listener.port)
    time.sleep(3 if ending == "exit" and transport.name == "tcp" else 0)
    await assert_all_arrive(ep, ending in ("close", "atexit"))
    await until(lambda: not (keeper / "fd/0").exists())


async def send_from_a_thread_and_return(parent, transport, address):
    ep = sync.connect(address, **transport.connect_options, **IMPATIENT)
    parent.block()

    def send_all():
        time.sleep(0.2)
        for message in MESSAGES:
            ep.send(message)

    KEPT.append(ep)
    threading.Thread(target=send_all).start()


KEPT = []


async def test_a_child_of_multiprocessing_returns_while_its_thread_sends(link, transport):
    listener = await link.listen()
    child = link.child(send_from_a_thread_and_return, transport, listener.address)
    ep = await link.accept(listener)
    child.tell()
    assert child.join() == 0
    await assert_all_arrive(ep, False)


async def answer_once_and_stop(parent, transport):
    has_sent = asyncio.Event()

    async def handler(ep):
        parent.block()
        for message in MESSAGES:
            await ep.send(message)
        has_sent.set()
        await ep.recv()

    async with await transport.listen(handler, **IMPATIENT) as listener:
        parent.tell(listener.address)
        await has_sent.wait()


async def test_a_listener_closes_after_its_handler_has_sent(link, transport):
    child = link.child(answer_once_and_stop, transport)
    ep = await link.connect(await child.hear())
    child.tell()
    assert child.join() == 0
    await assert_all_arrive(ep, False)
