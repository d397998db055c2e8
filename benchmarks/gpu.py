"""GPU arrays beside bare copies, staging through the host and torch's queue. Needs a card."""

import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from msgxfer.cli.units import format_number, format_size
from msgxfer.gpu import driver, outboxes
from msgxfer.transports.shm.gpu import channel

from .contenders import Contender, Link, ours
from .echo import (
    FEWEST_TRIPS,
    WARM_UP_TRIPS,
    batch_lengths,
    check_equal,
    prepare_batch,
    random_bytes,
    time_messages,
)
from .processes import MeasurementFailed, Side, run_pair
from .report import Row, print_table
from .settings import Settings

SIZES = (4, 64 << 10, 1 << 20, 2 << 20, 16 << 20, 256 << 20)
OURS, BY_HAND, HOST = "msgxfer", "get, send and asarray", "msgxfer, through the host"
BARE, TORCH = "two bare copies", "torch's queue, and a clone"
MODEL_BYTES, MODEL_TENSORS, MODEL_PUSHES = 2**30, 300, 9


def real_cupy() -> Any:
    return import_module("cupy")


def free_cupy() -> Any:
    return import_module("tests.gpu.free_cupy").install()


class HostArrays:
    """One way to bounce arrays. Lengths of batches stay on the link itself."""

    def __init__(self, link: Link, load_cupy: Callable[[], Any]) -> None:
        self.send, self.recv = link.send, link.recv
        self.upload = self.download = np.asarray


class GpuArrays(HostArrays):
    def __init__(self, link: Link, load_cupy: Callable[[], Any]) -> None:
        super().__init__(link, load_cupy)
        cupy = load_cupy()
        self.upload, self.download = cupy.asarray, cupy.ndarray.get


class ThroughTheHost(GpuArrays):
    def __init__(self, link: Link, load_cupy: Callable[[], Any]) -> None:
        super().__init__(link, load_cupy)
        channel.FROM_BYTES = 2**62


class StagedByHand(GpuArrays):
    def __init__(self, link: Link, load_cupy: Callable[[], Any]) -> None:
        super().__init__(link, load_cupy)

        async def recv() -> Any:
            return self.upload(await link.recv())

        self.send, self.recv = lambda array: link.send(array.get()), recv


class QueuedTensors(HostArrays):
    """The queue passes a handle. A tensor that came that way can't be sent on, but a clone can."""

    def __init__(self, link: Link, load_cupy: Callable[[], Any], device: str = "cuda") -> None:
        super().__init__(link, load_cupy)
        torch = import_module("torch")

        async def recv() -> Any:
            return (await link.recv()).clone()

        self.recv = recv
        self.upload = lambda host: torch.from_numpy(host).to(device)
        self.download = lambda tensor: tensor.cpu().numpy()


Way = Callable[[Link], HostArrays]


@asynccontextmanager
async def _open_queues(side: Side, queues: Any) -> AsyncIterator[Link]:
    import_module("torch.multiprocessing")

    async def send(message: Any) -> None:
        queues[side.is_server].put(message)

    async def recv() -> Any:
        return queues[not side.is_server].get()

    yield SimpleNamespace(send=send, recv=recv)


async def _echo(link: Link, make_way: Way) -> None:
    way = make_way(link)
    send, recv = way.send, way.recv
    async for count in batch_lengths(link):
        for _ in range(count):
            await send(await recv())


async def _time(link: Link, make_way: Way, sizes: Sequence[int], seconds: float) -> list[float]:
    way = make_way(link)
    send, recv, clock = way.send, way.recv, time.perf_counter

    def make_arrays(size: int) -> list[Any]:
        host = random_bytes(size)
        return [way.upload(host), way.upload(~host)]

    async def timer(link: Link, arrays: list[Any], count: int) -> Any:
        batch = await prepare_batch(link, arrays, count)
        marks = [clock()]
        for array in batch:
            await send(array)
            reply = await recv()
            marks.append(clock())
        check_equal(way.download(reply), way.download(array))
        return np.diff(marks) / 2

    # The peer starts CUDA now. In the warm-up, that would leave the first size only a few trips.
    await timer(link, make_arrays(sizes[0]), WARM_UP_TRIPS)
    times = await time_messages(link, [partial(make_arrays, n) for n in sizes], seconds, timer)
    return [float(np.median(each)) * 1e6 for each in times]


def _trial(contender: Contender, way: Way, sizes: Sequence[int], seconds: float) -> list[float]:
    client = partial(_time, make_way=way, sizes=sizes, seconds=seconds)
    return list(contender.run(partial(_echo, make_way=way), client)[1])


async def _time_bare(side: Side, load_cupy: Callable[[], Any], sizes: Sequence[int]) -> Any:
    """Into a buffer and out of it, a slot at a time, with one process and one wait."""
    if side.is_server:
        return None
    allocate, gpu, slot = load_cupy().cuda.alloc, driver.device(0), outboxes.SLOT_BYTES
    source, outbox, destination = map(allocate, (max(sizes), slot, max(sizes)))
    stream = gpu.new_stream()

    def copy(size: int) -> float:
        start = time.perf_counter()
        for offset in range(0, size, slot):
            count = min(slot, size - offset)
            gpu.copy(outbox.ptr, source.ptr + offset, count, stream)
            gpu.copy(destination.ptr + offset, outbox.ptr, count, stream)
        gpu.driver.call("cuStreamSynchronize", stream)
        return (time.perf_counter() - start) * 1e6

    with driver.entered(gpu):
        return [statistics.median(copy(size) for _ in range(4 * FEWEST_TRIPS)) for size in sizes]


def _model(nbytes: int, device: str) -> dict[str, Any]:
    torch, items = import_module("torch"), nbytes // 4 // MODEL_TENSORS
    return {f"layers.{n}.weight": torch.zeros(items, device=device) for n in range(MODEL_TENSORS)}


def _finish_work(device: str) -> None:
    if device == "cuda":
        import_module("torch").cuda.synchronize()


async def _load_model(link: Link, nbytes: int, device: str, is_queue: bool) -> None:
    model = _model(nbytes, device)
    for step in range(1, MODEL_PUSHES + 1):
        _finish_work(device)
        await link.send("ready")
        if is_queue:
            for name, tensor in (await link.recv()).items():
                model[name].copy_(tensor)
            _finish_work(device)
        else:
            await link.recv_into(model)
        await link.send("loaded")
        if not all((tensor == step).all() for tensor in model.values()):
            raise AssertionError("what arrived differs from what was sent")


async def _push_model(link: Link, nbytes: int, device: str) -> list[float]:
    model, times = _model(nbytes, device), []
    for _ in range(MODEL_PUSHES):
        for tensor in model.values():
            tensor += 1
        _finish_work(device)
        await link.recv()
        start = time.perf_counter()
        await link.send(model)
        await link.recv()
        times.append((time.perf_counter() - start) * 1e3)
    if fallbacks := getattr(getattr(link, "stats", None), "fallbacks", None):
        print(f"Some of the model went through the host: {fallbacks['gpu']}\n")
    return [statistics.median(times)]


def _torchs_queues() -> Contender:
    make = import_module("torch.multiprocessing").get_context("spawn").SimpleQueue
    return Contender(TORCH, partial(_open_queues, queues=(make(), make())))


def compare_models(settings: Settings, nbytes: int, device: str) -> Iterator[Row]:
    def measure(contender: Contender, is_queue: bool) -> float:
        load = partial(_load_model, nbytes=nbytes, device=device, is_queue=is_queue)
        push = partial(_push_model, nbytes=nbytes, device=device)
        return settings.interleave({0: lambda: contender.run(load, push)[1]})[0][0]

    work = f"{format_size(nbytes)} model of {MODEL_TENSORS} tensors, into place"
    own = measure(ours("host"), False)
    try:
        yield Row(
            work, "ms", own, "torch's queue and copy_", measure(_torchs_queues(), True), "faster", 5
        )
    except MeasurementFailed as error:
        print(f"torch's queue failed: {error}\n")
        yield Row(work, "ms", own)


def compare(
    settings: Settings, sizes: Sequence[int], load_cupy: Callable[[], Any], torch_device: str | None
) -> Iterator[Row]:
    def trial(contender: Contender, way: Any) -> Callable[[], list[float]]:
        way = partial(way, load_cupy=load_cupy)
        return partial(_trial, contender, way, sizes, settings.seconds)

    ways = {OURS: GpuArrays, BY_HAND: StagedByHand, HOST: ThroughTheHost}
    trials = {name: trial(ours("host"), way) for name, way in ways.items()}
    trials[BARE] = lambda: run_pair(partial(_time_bare, load_cupy=load_cupy, sizes=sizes))[1]
    times = settings.interleave(trials)
    if torch_device is not None:
        tensors = partial(QueuedTensors, device=torch_device)
        try:
            times |= settings.interleave({TORCH: trial(_torchs_queues(), tensors)})
        except MeasurementFailed as error:  # It needs CUDA's IPC, which a container may refuse.
            print(f"{TORCH} failed: {error}\n")
    lines = [[name, *map(_time_and_rate, each, sizes)] for name, each in times.items()]
    print_table([["One way", *map(format_size, sizes)], *lines])
    for other in (BY_HAND, HOST):
        for size, own, theirs in zip(sizes, times[OURS], times[other], strict=True):
            yield Row(f"GPU array, {format_size(size)}", "us", own, other, theirs, "at most", 1)
    for other, target in ((BARE, 0.8), (HOST, 20)):
        own, theirs = (sizes[-1] / times[name][-1] for name in (OURS, other))
        yield Row(
            f"GPU array, {format_size(sizes[-1])}", "MB/s", own, other, theirs, "at least", target
        )


def _time_and_rate(microseconds: float, size: int) -> str:
    return f"{format_number(microseconds)} us, {format_number(size / microseconds)} MB/s"


def run(settings: Settings) -> Iterator[Row]:
    try:
        real_cupy().cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        print(f"gpu is skipped, since it needs CuPy and a card: {error}\n")
        return
    try:
        has_torch = import_module("torch").cuda.is_available()
    except ImportError:
        has_torch = False
    if not has_torch:
        print(f"{TORCH} is skipped, since it needs a CUDA build of PyTorch\n")
    yield from compare(settings, SIZES, real_cupy, "cuda" if has_torch else None)
    if has_torch:
        yield from compare_models(settings, MODEL_BYTES, "cuda")


def run_overhead(settings: Settings) -> Iterator[Row]:
    """msgxfer's own time for a GPU array, with mocks that cost nothing. It uses no GPU."""
    import_module("tests.gpu.free_cupy").load()
    times = settings.interleave(
        {
            way: partial(
                _trial, ours("host"), partial(way, load_cupy=free_cupy), [4], settings.seconds
            )
            for way in (GpuArrays, HostArrays)
        }
    )
    [own], [host] = times[GpuArrays], times[HostArrays]
    yield Row("4 B with a mock CuPy and no GPU", "us", own, "a host array", host, "at most", 10)
