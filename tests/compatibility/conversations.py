"""What two releases say to each other. Both run this file, so it may use only the public API.

In a conversation, `line` keeps the two processes in step, and exactly one of them `leads`.
"""

import asyncio
import dataclasses
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import msgxfer
from tests.support.memory import ring_bytes
from tests.support.processes import Line

MAX_BUFFERED = 4 * 2**20
LENT_BYTES = 100 * 2**20


@msgxfer.register
@dataclasses.dataclass
class Reading:
    samples: np.ndarray
    unit: str


def ramp(nbytes, start=0):
    return np.arange(start, start + nbytes // 4, dtype="<u4")


def messages():
    """Each message by its tag."""
    return {
        None: ramp(64),
        -7: np.asfortranarray(ramp(2**20).reshape(512, -1), ">f8"),
        2**70: ramp(2**20)[::2],
        "dict": {"small": ramp(8), "large": ramp(2**19), 3: [None, True, 1.5, "é", b"\0", 2**70]},
        ("tuple", 1, None): (ramp(0), (1j, frozenset([2])), np.float32(3), bytes(range(256)) * 999),
        "tied": [tied := ramp(2**20), tied[:]],
        "dataclass": Reading(ramp(4096), "volt"),
    }


def assert_same(got, wanted):
    assert type(got) is type(wanted), (type(got), type(wanted))
    if isinstance(wanted, np.ndarray):
        assert (got.dtype, np.isfortran(got)) == (wanted.dtype, np.isfortran(wanted))
        assert np.array_equal(got, wanted), (got, wanted)
    elif isinstance(wanted, Reading):
        assert_same(vars(got), vars(wanted))
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    else:
        assert got == wanted, (got, wanted)


async def cancel(send):
    assert not send.done()
    send.cancel()
    await asyncio.wait([send])
    assert send.cancelled()


async def withdraw(ep, line, sends, nbytes):
    """Cancel a send that has begun. It can't finish, since the receiver's loop stands still."""
    if sends:
        await line.hear()
        send = asyncio.create_task(ep.send(ramp(nbytes), "withdrawn"))
        await asyncio.wait([send], timeout=0.1)
        await cancel(send)
        line.tell()
        await ep.send("instead", "withdrawn")
    else:
        line.tell()
        line.block()
        assert_same(await ep.recv("withdrawn"), "instead")


async def offer(ep, line, sends):
    """Behind a backlog that takes all the credit, a message can only be offered and pulled."""
    backlog, pulled = ramp(2 * MAX_BUFFERED), ramp(2 * MAX_BUFFERED, start=1)
    if sends:
        await ep.send(backlog, "backlog")
        retracted = asyncio.create_task(ep.send(backlog, "offered"))
        await line.hear()
        await cancel(retracted)
        line.tell()
        await ep.send(pulled, "offered")
    else:
        assert (await ep.probe("offered")).shape == backlog.shape
        line.tell()
        await line.hear()
        assert_same(await ep.recv("offered"), pulled)
        assert_same(await ep.recv("backlog"), backlog)


async def everyday(ep, line, leads):
    for sends in (leads, not leads):
        await withdraw(ep, line, sends, 48 * 2**20)  # more than the kernel or a ring holds
        if sends:
            for tag, message in messages().items():
                await ep.send(message, tag)
        else:
            for tag, message in reversed(messages().items()):
                assert_same(await ep.recv(tag), message)
        await offer(ep, line, sends)
    assert ep.stats.bytes_by_channel[ep.transport] >= 8 * MAX_BUFFERED


async def moved(ep, line, leads):
    wanted = ramp(2**20).reshape(512, -1)
    for sends in (leads, not leads):
        if sends:
            whole, sliced = (msgxfer.shared_empty(wanted.shape, wanted.dtype) for _ in range(2))
            whole[:] = sliced[:] = wanted
            await ep.send(whole, move=True)
            await ep.send({"copied": wanted, "moved": sliced[1::2, ::-1]}, move=True)
        else:
            assert_same(await ep.recv(), wanted)
            assert_same(await ep.recv(), {"copied": wanted, "moved": wanted[1::2, ::-1]})
    assert ep.stats.bytes_by_channel["moved"] == 3 * wanted.nbytes


async def rested(ep, line, leads):
    """Pauses for long enough that a release that can gives its ring's pages back."""
    for start in range(2):
        for sends in (leads, not leads):
            if sends:
                await ep.send(ramp(3 * 2**20 + 20, start))
            else:
                assert_same(await ep.recv(), ramp(3 * 2**20 + 20, start))
        while not start and ring_bytes() > 2**21 + 2**16:
            await asyncio.sleep(0.01)
        line.tell()
        await line.hear()


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


async def lent(ep, line, leads):
    before = bytes_read()
    for sends in (leads, not leads):
        await withdraw(ep, line, sends, LENT_BYTES + 2**20)
        if sends:
            await ep.send(ramp(LENT_BYTES, start=1))
        else:
            assert_same(await ep.recv(), ramp(LENT_BYTES, start=1))
    # A loan that is declined half way would arrive too, but the ring is never `read`.
    assert bytes_read() - before > 0.9 * LENT_BYTES


async def converse(conversation, ep, line, leads):
    await conversation(ep, line, leads)
    if leads:
        await ep.send("goodbye")
        await ep.close()
    else:
        assert [message async for message in ep] == ["goodbye"]  # A lost connection would raise.
        await ep.wait_closed()


async def meet(line, conversation, transport, address, options):
    """Connect to the address, or listen if there is none. The client leads."""
    if address:
        ep = await msgxfer.connect(address, **transport.connect_options | options)
    else:
        options = transport.listen_options | options
        async with msgxfer.listen(transport.new_address(), **options) as listener:
            line.tell(listener.address)
            ep = await listener.accept()
    assert ep.transport == transport.name
    await converse(conversation, ep, line, leads=bool(address))


async def swap_serialized(line):
    """Tell the other side what `serialize` gives here, and open what it gives there."""
    packed = map(msgxfer.serialize, messages().values())
    ours = [(header, list(map(bytes, frames))) for header, frames in packed]
    _, theirs = await asyncio.gather(asyncio.to_thread(line.tell, ours), line.hear())
    assert_same([msgxfer.deserialize(*each) for each in theirs], list(messages().values()))


def assert_imported_from(folder):
    # An editable install would supply any module that the release's folder lacks.
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "msgxfer":
            assert Path(module.__file__).is_relative_to(folder), module


def main():
    """The old release's process, which is started in that release's folder."""
    assert_imported_from(Path.cwd())
    line = Line(Connection(int(sys.argv[1])))
    line.tell()
    program, args = line.block()
    asyncio.run(program(line, *args))
    assert_imported_from(Path.cwd())
