"""The other end of a connection, written from docs/wire-format.md with none of msgxfer's code.

It says exactly what a test tells it to, true or not.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import hmac
import mmap
import os
import socket
import ssl
import struct

import msgpack

from msgxfer.system import _syscalls

MAGIC = b"MSGXFER\0"
PREFIX = struct.Struct("<HHIIQ")
MESSAGE, CHUNK, WITHDRAW, CREDIT, OFFER, PULL, RETRACT, ASK, ASK_ANY, CLEAR, REFUSE, END = range(
    1, 13
)
MOVED = 16

F_ADD_SEALS, F_SEAL_SHRINK = 1033, 2
RING_START = 4096
HEAD, ORIGIN, TAIL, READER_ASLEEP, WRITER_ASLEEP = 0, 8, 128, 256, 384

_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def framed(body, version=3):
    return MAGIC + struct.pack("<HH", version, len(body)) + body


def note(**fields):
    return framed(msgpack.packb(fields))


def hello(transport="socket", **changes):
    limits = {"max_message_size": 2**34, "max_buffered": 2**26, "allow_pickle": False}
    return limits | {"transports": [transport], "features": [], "challenge": None} | changes


def proof(token, role, client_hello, listener_hello):
    hellos = hashlib.sha256(client_hello + listener_hello).digest()
    return hmac.digest(hashlib.sha256(token).digest(), role + hellos, "sha256")


def record(kind, tag=b"", body=b"", header_size=0, value=0):
    return PREFIX.pack(kind, len(tag), len(body), header_size, value) + tag + body


def array_header(nbytes, shape=None, dtype="|u1", library="numpy", order="C", device="cpu"):
    shape = [nbytes] if shape is None else shape
    return msgpack.packb([1, 0, [library, dtype, order, device], shape, nbytes])


def message(payload, header=None, tag=b"", nbytes=None):
    """A MESSAGE record. With `nbytes`, the payload is only the first part of that many."""
    nbytes = len(payload) if nbytes is None else nbytes
    header = array_header(nbytes) if header is None else header
    return record(MESSAGE, tag, header + payload, len(header), nbytes)


def offer(nbytes, header=b"", tag=b"", number=1):
    return record(OFFER, tag, struct.pack("<Q", number) + header, value=nbytes)


def make_memory(size=RING_START + 2 * 2**18, seals=F_SEAL_SHRINK):
    memory = _syscalls.memfd_create(b"raw")
    os.ftruncate(memory, size)
    fcntl.fcntl(memory, F_ADD_SEALS, seals)
    return memory


def door_address(name):
    return f"\0msgxfer-{name.hex()}"


async def when_ready(call, *args):
    while True:
        try:
            return call(*args)
        except _NOT_YET:
            await asyncio.sleep(0.001)


class Rings:
    """The shared memory, with a socket's `send` and `recv`. Side 0 is the client."""

    reads_doorbell = True

    def __init__(self, memory, side, doorbell):
        self.map = mmap.mmap(memory, 0)
        self.capacity = (len(self.map) - RING_START) // 2
        self.ours, self.theirs = side, 1 - side
        self.doorbell = doorbell
        self._words = memoryview(self.map)[:RING_START].cast("Q")

    def get(self, ring, word):
        return self._words[(512 * ring + word) // 8]

    def set(self, ring, word, value):
        self._words[(512 * ring + word) // 8] = value % 2**64
        with contextlib.suppress(OSError):
            self.doorbell.send(b"\0")

    def send(self, data):
        head = self.get(self.ours, HEAD)
        place = self._place(self.ours, head, self.capacity - head + self.get(self.ours, TAIL))
        count = min(len(data), place.stop - place.start)
        self.map[place.start : place.start + count] = data[:count]
        self.set(self.ours, HEAD, head + count)
        return count

    def recv(self, limit):
        tail = self.get(self.theirs, TAIL)
        count = min(limit, self.get(self.theirs, HEAD) - tail)
        if not count and self.reads_doorbell and self._has_hung_up():
            return b""
        data = self.map[self._place(self.theirs, tail, count)]
        self.set(self.theirs, TAIL, tail + len(data))
        return data

    def close(self):
        self._words.release()
        self.map.close()

    def _has_hung_up(self):
        while self.doorbell.recv(4096):
            pass
        return True

    def _place(self, ring, position, count):
        if not count:
            raise BlockingIOError
        start, offset = (
            RING_START + ring * self.capacity,
            (position - self.get(ring, ORIGIN)) % self.capacity,
        )
        return slice(start + offset, start + min(offset + count, self.capacity))


class RawPeer:
    def __init__(self, sock, cleanup):
        self._cleanup = cleanup
        self.stream = self._own(sock)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def secure(self, context, server_hostname=None):
        self.stream = self._own(
            context.wrap_socket(
                self.stream,
                server_side=server_hostname is None,
                server_hostname=server_hostname,
                do_handshake_on_connect=False,
            )
        )
        await when_ready(self.stream.do_handshake)

    async def write(self, data):
        data = memoryview(data)
        while data:
            data = data[await when_ready(self.stream.send, data) :]

    async def read(self, count):
        data = bytearray()
        while len(data) < count:
            piece = await when_ready(self.stream.recv, count - len(data))
            assert piece, f"the other side hung up after {bytes(data[:100])!r}"
            data += piece
        return bytes(data)

    async def read_record(self):
        prefix = await self.read(PREFIX.size)
        _, tag_size, body_size, _, _ = PREFIX.unpack(prefix)
        return prefix + await self.read(tag_size + body_size)

    async def read_note(self):
        """Return the body, still packed."""
        start = await self.read(12)
        assert start[:10] == MAGIC + b"\3\0"
        return await self.read(int.from_bytes(start[10:], "little"))

    async def say(self, **fields):
        await self.write(note(**fields))

    async def hear(self):
        return msgpack.unpackb(await self.read_note())

    async def until_dropped(self):
        """Return what comes before the other side hangs up, which must be well before a timeout."""
        data = b""
        async with asyncio.timeout(5):
            with contextlib.suppress(ConnectionError, ssl.SSLError):
                while piece := await when_ready(self.stream.recv, 2**16):
                    data += piece
        return data

    def unix_socket(self):
        return self._own(socket.socket(socket.AF_UNIX))

    async def take_rings(self):
        """The client's part of the move to shared memory. Returns the memory's descriptor."""
        name, secret, door = os.urandom(16), os.urandom(32), self.unix_socket()
        door.bind(door_address(name))
        door.listen()
        await self.say(name=name, secret=secret)
        assert await self.hear() == {"ok": True}
        doorbell = self._own(door.accept()[0])
        claimed, [memory], _, _ = socket.recv_fds(doorbell, 32, 1)
        self._cleanup.callback(os.close, memory)
        assert claimed == secret
        await self.say(ok=True)
        self.use_rings(memory, 0, doorbell)
        return memory

    def knock(self, name, secret, *descriptors):
        """Call at a client's door, and return the socket."""
        doorbell = self.unix_socket()
        doorbell.connect(door_address(name))
        if secret:
            socket.send_fds(doorbell, [secret], descriptors)
        return doorbell

    async def give_rings(self, request, memory):
        """The listener's part, up to the client's answer. Returns the doorbell."""
        self._cleanup.callback(os.close, memory)
        doorbell = self.knock(request["name"], request["secret"], memory)
        await self.say(ok=True)
        return doorbell

    def use_rings(self, memory, side, doorbell):
        self.stream = Rings(memory, side, doorbell)
        self._cleanup.callback(self.stream.close)

    def _own(self, sock):
        sock.setblocking(False)
        return self._cleanup.enter_context(sock)
