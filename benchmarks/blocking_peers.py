"""Peers that pickle whole messages and block, each at its best settings."""

import ctypes
import fcntl
import multiprocessing
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from pickle import dumps, loads
from tempfile import TemporaryDirectory
from typing import Any

from .contenders import Contender
from .echo import batch_lengths, finish_batch, prepare_batch
from .mpi_ranks import run_pair_of_ranks
from .processes import Program, Side, run_pair

LARGEST_PICKLE = 1 << 20
MOST_POLLS = 200_000_000  # So that a process whose peer has died stops spinning.
FOLDER_VARIABLE = "MSGXFER_BENCH_ICEORYX2_FOLDER"


@dataclass(frozen=True)
class BlockingLink:
    """`put` and `get` take mpi4py's arguments, so that its calls need no wrapper.

    Only the announcements between batches go through the coroutines.
    """

    put: Callable[[Any, int], None]
    get: Callable[[None, int], Any]
    peer: int = 0

    async def send(self, message: Any) -> None:
        self.put(message, self.peer)

    async def recv(self) -> Any:
        return self.get(None, self.peer)


async def echo_blocking(link: BlockingLink) -> None:
    put, get, peer = link.put, link.get, link.peer
    async for count in batch_lengths(link):
        for _ in range(count):
            put(get(None, peer), peer)


async def time_blocking(link: BlockingLink, messages: Sequence[Any], count: int) -> Any:
    put, get, peer, clock = link.put, link.get, link.peer, time.perf_counter
    batch = await prepare_batch(link, messages, count)
    marks = [clock()]
    for message in batch:
        put(message, peer)
        reply = get(None, peer)
        marks.append(clock())
    return finish_batch(marks, reply, message)


@asynccontextmanager
async def _open_mpi(rank: Any) -> AsyncIterator[BlockingLink]:
    yield BlockingLink(rank.world.send, rank.world.recv, 1 - rank.world.rank)


@asynccontextmanager
async def _open_pipe(side: Side) -> AsyncIterator[BlockingLink]:
    # One-way pipes are quicker than the pair of sockets behind a duplex one.
    far_end, outgoing = multiprocessing.Pipe(duplex=False)
    with suppress(PermissionError):
        fcntl.fcntl(outgoing, fcntl.F_SETPIPE_SZ, LARGEST_PICKLE)
    with far_end, outgoing, await side.swap(far_end) as incoming:
        write, read = outgoing.send_bytes, incoming.recv_bytes
        # Its own `send` makes a pickler for each message, and shared memory for each tensor.
        yield BlockingLink(lambda message, _: write(dumps(message, 5)), lambda _, __: loads(read()))


def _iceoryx2_link(publisher: Any, subscriber: Any) -> BlockingLink:
    from iceoryx2 import SampleMutUninit

    # The native calls, without the Python wrappers that check the payload's type every time.
    loan = getattr(publisher, "__loan_slice_uninit")
    assume_init = getattr(SampleMutUninit, "__assume_init")
    receive, copy = subscriber.receive, ctypes.memmove
    slot_at = (ctypes.c_char * LARGEST_PICKLE).from_address

    def put(message: Any, _: int) -> None:
        data = dumps(message, 5)
        sample = loan(len(data))
        copy(sample.payload_ptr, data, len(data))
        assume_init(sample).send()

    def get(_: None, __: int) -> Any:
        for _ in repeat(None, MOST_POLLS):
            if (sample := receive()) is not None:
                return loads(slot_at(sample.payload_ptr))  # In place: a pickle marks its own end.
        raise TimeoutError("nothing came from the other process")

    return BlockingLink(put, get)


def iceoryx2_node(folder: Path) -> Any:
    import iceoryx2 as iox

    iox.set_log_level(iox.LogLevel.Error)
    config = iox.config.default()
    config.global_cfg.root_path = iox.Path.new(str(folder))
    config.global_cfg.prefix = iox.FileName.new(folder.name)
    builder = iox.NodeBuilder.new().config(config)
    return builder.signal_handling_mode(iox.SignalHandlingMode.Disabled).create(iox.ServiceType.Ipc)


def remove_iceoryx2_segments(folder: Path) -> None:
    """They can't be put in the folder, so they are named after it."""
    for segment in Path("/dev/shm").glob(f"{folder.name}*"):
        segment.unlink(missing_ok=True)


@asynccontextmanager
async def _open_iceoryx2(side: Side) -> AsyncIterator[BlockingLink]:
    import iceoryx2 as iox

    node = iceoryx2_node(Path(os.environ[FOLDER_VARIABLE]))

    def topic(to_server: bool) -> Any:
        service = node.service_builder(iox.ServiceName.new("ping" if to_server else "pong"))
        service = service.publish_subscribe(iox.Slice[ctypes.c_uint8])
        # With overflow, a message could push out the announcements before it.
        return service.max_publishers(1).max_subscribers(1).enable_safe_overflow(False)

    with ExitStack() as ports:
        incoming = topic(side.is_server).create()
        subscriber = incoming.subscriber_builder().create()
        ports.callback(subscriber.delete)
        await side.swap()
        outgoing = topic(not side.is_server).open()
        publisher = outgoing.publisher_builder().initial_max_slice_len(LARGEST_PICKLE).create()
        ports.callback(publisher.delete)
        yield _iceoryx2_link(publisher, subscriber)


def _run_pair_in_folder(program: Program, *, env: Mapping[str, str]) -> tuple[Any, Any]:
    """Clean up after iceoryx2 from outside, which also works when a side is killed."""
    with TemporaryDirectory(prefix="msgxfer-bench-") as folder:
        try:
            return run_pair(program, env={**env, FOLDER_VARIABLE: folder})
        finally:
            remove_iceoryx2_segments(Path(folder))


PEERS = {
    "mpi": Contender("mpi4py", _open_mpi, launch=run_pair_of_ranks),
    "pipe": Contender("Pipe", _open_pipe),
    "iceoryx2": Contender("iceoryx2", _open_iceoryx2, launch=_run_pair_in_folder),
}
