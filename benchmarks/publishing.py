"""A publisher's CPU and rate, and how soon subscribers have a frame, beside pyzmq and iceoryx2."""

import ctypes
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from msgxfer import sync

from .blocking_peers import iceoryx2_node, remove_iceoryx2_segments
from .processes import TIME_LIMIT, MeasurementFailed
from .report import Row
from .settings import Settings

MODEL_BYTES = 64 << 20
FRAME_BYTES = 1080 * 1920 * 3
WARM_UP = 6

Put = Callable[[Any], object]
Get = Callable[[], Any]


# Each contender has a publisher, which gives an address and `put`, and a subscriber, which gives
# `get`. That sleeps until there is a value, and returns it in memory of the subscriber's own.


@contextmanager
def _our_publisher(folder: str) -> Iterator[tuple[str, Put]]:
    with sync.Publisher("127.0.0.1:0") as publisher:
        yield publisher.address, publisher.publish


def _our_subscriber(address: str, nbytes: int) -> Get:
    return partial(sync.Subscriber(address).recv_into, np.ones(nbytes, np.uint8))


@contextmanager
def _zmq_publisher(folder: str) -> Iterator[tuple[str, Put]]:
    import zmq

    with zmq.Context() as context, context.socket(zmq.PUB) as socket:
        socket.linger, socket.sndbuf = 0, 8 << 20
        socket.bind(address := f"ipc://{folder}/frames")
        yield address, partial(socket.send, copy=False)


def _zmq_subscriber(address: str, nbytes: int) -> Get:
    import zmq

    socket = zmq.Context().socket(zmq.SUB)
    socket.rcvbuf = 8 << 20
    socket.connect(address)
    socket.subscribe(b"")
    time.sleep(0.3)  # Nothing tells when the subscription has reached the publisher.
    return lambda: np.frombuffer(socket.recv(copy=False), np.uint8)


def _iceoryx2_services(folder: str) -> tuple[Any, Any]:
    import iceoryx2 as iox

    builder = partial(iceoryx2_node(Path(folder)).service_builder, iox.ServiceName.new("frames"))
    frames = builder().publish_subscribe(iox.Slice[ctypes.c_uint8])
    return frames.open_or_create(), builder().event().open_or_create()


@contextmanager
def _iceoryx2_publisher(folder: str) -> Iterator[tuple[str, Put]]:
    frames, events = _iceoryx2_services(folder)
    publisher = frames.publisher_builder().initial_max_slice_len(FRAME_BYTES).create()
    notifier = events.notifier_builder().create()

    def put(array: Any) -> None:
        sample = publisher.loan_slice_uninit(array.nbytes)
        ctypes.memmove(sample.payload_ptr, array.ctypes.data, array.nbytes)
        sample.assume_init().send()
        notifier.notify()

    try:
        yield folder, put
    finally:
        publisher.delete()
        notifier.delete()
        remove_iceoryx2_segments(Path(folder))


def _iceoryx2_subscriber(folder: str, nbytes: int, copies: bool = True) -> Get:
    frames, events = _iceoryx2_services(folder)
    subscriber, listener = frames.subscriber_builder().create(), events.listener_builder().create()
    out = np.ones(nbytes, np.uint8)

    def get() -> Any:
        while (sample := subscriber.receive()) is None:
            listener.blocking_wait()
        ctypes.memmove(out.ctypes.data, sample.payload_ptr, nbytes if copies else 1)
        return out

    return get


OURS = _our_publisher, _our_subscriber
FRAME_CONTENDERS = {
    "msgxfer": OURS,
    "pyzmq PUB/SUB": (_zmq_publisher, _zmq_subscriber),
    "iceoryx2": (_iceoryx2_publisher, _iceoryx2_subscriber),
    "iceoryx2, not copied out": (_iceoryx2_publisher, partial(_iceoryx2_subscriber, copies=False)),
}


def _subscribe(subscriber: Any, address: str, nbytes: int, pipe: Connection, reports: bool) -> None:
    get = subscriber(address, nbytes)
    pipe.send(None)
    while True:
        mark = int(get()[0])
        if reports:
            pipe.send((mark, time.perf_counter()))


@contextmanager
def _audience(
    contender: Any, count: int, nbytes: int, reports: bool = True
) -> Iterator[tuple[Put, list[Connection], list[int]]]:
    """A publisher here, and subscribers in fresh processes: their pipes and their ids."""
    context, pipes, pids = multiprocessing.get_context("spawn"), [], []
    with TemporaryDirectory(prefix="msgxfer-bench-") as folder, ExitStack() as stack:
        address, put = stack.enter_context(contender[0](folder))
        for _ in range(count):
            ours, theirs = context.Pipe(duplex=False)
            arguments = contender[1], address, nbytes, theirs, reports
            with theirs:
                process = context.Process(target=_subscribe, args=arguments)
                process.start()
            for step in (ours.close, process.join, process.kill):
                stack.callback(step)
            pipes.append(ours)
            pids.append(process.pid)
        _hear(pipes)
        yield put, pipes, pids


def _hear(pipes: list[Connection]) -> list[Any]:
    try:
        if all(pipe.poll(TIME_LIMIT) for pipe in pipes):
            return [pipe.recv() for pipe in pipes]
    except EOFError:
        pass
    raise MeasurementFailed("a subscriber died or hung")


def _deliver(put: Put, pipes: list[Connection], array: Any, number: int) -> tuple[float, float]:
    """The time until the last subscriber has the array, and this process's CPU until then."""
    array[0] = mark = number % 256
    cpu, start = time.process_time(), time.perf_counter()
    put(array)
    time.sleep(0.03)  # Reading the reports at once would take a core from the subscribers.
    while not all(pipe.poll() for pipe in pipes) and time.perf_counter() < start + TIME_LIMIT:
        time.sleep(0.1)
    cpu = time.process_time() - cpu
    marks, times = zip(*_hear(pipes), strict=True)
    if set(marks) != {mark}:
        raise MeasurementFailed("a subscriber got the wrong value")
    return max(times) - start, cpu


def _measure_cpu(count: int) -> list[float]:
    """Of a publish, and of a plain copy that takes turns with it."""
    array, other = np.ones(MODEL_BYTES, np.uint8), np.ones(MODEL_BYTES, np.uint8)
    ours, copies = [], []
    with _audience(OURS, count, MODEL_BYTES) as (put, pipes, _):
        for number in range(WARM_UP + 10):
            ours.append(_deliver(put, pipes, array, number)[1])
            start = time.process_time()
            np.copyto(other, array)
            copies.append(time.process_time() - start)
    return [1e3 * statistics.median(each[WARM_UP:]) for each in (ours, copies)]


def _measure_rates(seconds: float) -> list[float]:
    """With one of four subscribers stopped, with all running, and with that one gone."""
    array = np.ones(MODEL_BYTES, np.uint8)

    def rate() -> float:
        for _ in range(WARM_UP):
            put(array)
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            put(array)
            count += 1
        return count / elapsed

    with _audience(OURS, 4, MODEL_BYTES, reports=False) as (put, _, pids):
        rate()
        running = rate()
        os.kill(pids[0], signal.SIGSTOP)
        stopped = rate()
        os.kill(pids[0], signal.SIGKILL)
        return [stopped, running, rate()]


def _measure_frames(contender: Any) -> list[float]:
    frame = np.ones(FRAME_BYTES, np.uint8)
    with _audience(contender, 4, FRAME_BYTES) as (put, pipes, _):
        times = [_deliver(put, pipes, frame, number)[0] for number in range(WARM_UP + 20)]
    return [1e3 * statistics.median(times[WARM_UP:])]


def run(settings: Settings) -> Iterator[Row]:
    figures = settings.interleave(
        {
            "four": partial(_measure_cpu, 4),
            "sixteen": partial(_measure_cpu, 16),
            "rates": partial(_measure_rates, 3 * settings.seconds),
            **{name: partial(_measure_frames, each) for name, each in FRAME_CONTENDERS.items()},
        }
    )
    (four, copy), (sixteen, _) = figures.pop("four"), figures.pop("sixteen")
    work = "Publisher's CPU for 64 MiB, {} subscribers"
    yield Row(work.format(4), "ms", four, "np.copyto", copy, "at most", 1.5)
    yield Row(work.format(16), "ms", sixteen, "4 subscribers", four, "at most", 1.2)
    stopped, running, gone = figures.pop("rates")
    work = "Publishing 64 MiB, 1 of 4 subscribers stopped"
    yield Row(work, "/s", stopped, "all running", running, "at least", 0.9)
    yield Row(work, "/s", stopped, "that one gone", gone, "at least", 0.9)
    [ours] = figures.pop("msgxfer")
    for name, [theirs] in figures.items():
        target = 3 if "zmq" in name else None
        yield Row("1080p frame to 4 subscribers", "ms", ours, name, theirs, "faster", target)
