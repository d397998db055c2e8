"""msgxfer.multiprocessing's queues, pools and data loaders, in items a second."""

import concurrent.futures
import multiprocessing
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import msgxfer.multiprocessing as ours

from .message_kinds import scalars
from .processes import TIME_LIMIT, MeasurementFailed
from .report import Row
from .settings import Settings

FRAME_SHAPE = 1080, 1920, 3
WORKERS = 2
STOCK = 200
# A trial is this many times `--seconds` long, since some contenders take 30 ms for an item.
LENGTH_FACTOR = 4

_FORK = multiprocessing.get_context("fork")


def in_fresh_process(trial: Callable[[float], float], seconds: float) -> list[float]:
    """So that no contender inherits another's heap, threads or imports."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as runner:
        try:
            return [runner.submit(trial, LENGTH_FACTOR * seconds).result(TIME_LIMIT)]
        except Exception as error:
            raise MeasurementFailed(repr(error)) from error


def rate_of(run_batch: Callable[[], int], seconds: float) -> float:
    """The first batch is a warm-up."""
    run_batch()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        count += run_batch()
    return count / elapsed


# Queues.


@dataclass(frozen=True)
class Traffic:
    """`make_stock` returns a function that gives the item for an index."""

    make_stock: Callable[[], Callable[[int], Any]]
    batch: int
    maxsize: int = 0
    processes: int = 1


def dicts() -> Callable[[int], Any]:
    stock = [scalars(index) for index in range(STOCK)]
    return lambda index: stock[index % STOCK]


def frames() -> Callable[[int], Any]:
    video = np.random.default_rng(0).integers(0, 256, (1080 + STOCK, 1920, 3), np.uint8)
    return lambda index: video[index % STOCK :][:1080]


def fresh_tensors() -> Callable[[int], Any]:
    import torch

    torch.set_num_threads(1)
    frame_at = frames()
    return lambda index: torch.from_numpy(frame_at(index)).clone()


def _use(item: Any) -> None:
    """Read from each page, which a tensor that is only mapped has yet to pay for."""
    if type(item) is not dict:
        np.asarray(item).reshape(-1)[::4096].sum()


def _produce(queue: Any, item_at: Callable[[int], Any], batch: int, barrier: Any) -> None:
    while True:
        barrier.wait()
        for index in range(batch):
            queue.put(item_at(index), timeout=TIME_LIMIT)
        barrier.wait()


def _take(queue: Any, count: int) -> Iterator[Any]:
    """faster-fifo is quickest when it hands over all that it has."""
    while count and hasattr(queue, "get_many"):
        taken = queue.get_many(timeout=TIME_LIMIT, max_messages_to_get=count)
        count -= len(taken)
        yield from taken
    for _ in range(count):
        yield queue.get(timeout=TIME_LIMIT)


def _consume(queue: Any, batch: int, barrier: Any) -> None:
    while True:
        barrier.wait()
        for item in _take(queue, batch):
            _use(item)
        barrier.wait()


def queue_rate(make_queue: Callable[[int], Any], traffic: Traffic, seconds: float) -> float:
    item_at, queue = traffic.make_stock(), make_queue(traffic.maxsize)
    barrier = _FORK.Barrier(2 * traffic.processes + 1, timeout=TIME_LIMIT)
    programs = [
        partial(_produce, queue, item_at, traffic.batch, barrier),
        partial(_consume, queue, traffic.batch, barrier),
    ]
    processes = [_FORK.Process(target=each) for each in programs * traffic.processes]

    def run_batch() -> int:
        barrier.wait()
        barrier.wait()
        return traffic.batch * traffic.processes

    for process in processes:
        process.start()
    try:
        return rate_of(run_batch, seconds)
    finally:
        for process in processes:
            process.kill()
            process.join()


def our_queue(maxsize: int) -> Any:
    return ours.Queue(maxsize)


def standard_queue(maxsize: int) -> Any:
    """With torch imported, this is torch's queue too."""
    return _FORK.Queue(maxsize)


def faster_fifo_queue(maxsize: int) -> Any:
    import faster_fifo

    return faster_fifo.Queue(max_size_bytes=64 * 2**20)


# Pools.


def mark(frame: Any) -> Any:
    frame[0, 0, 0] = 1
    return frame


def our_executor() -> Any:
    return ours.ProcessPoolExecutor(WORKERS, _FORK)


def standard_executor() -> Any:
    return concurrent.futures.ProcessPoolExecutor(WORKERS, _FORK)


def our_pool() -> Any:
    return ours.get_context("fork").Pool(WORKERS)


def standard_pool() -> Any:
    return _FORK.Pool(WORKERS)


def frame_map_rate(make_pool: Callable[[], Any], seconds: float) -> float:
    work = list(map(frames(), range(16)))
    with make_pool() as pool:
        rate = rate_of(lambda: sum(int(each[0, 0, 0]) for each in pool.map(mark, work)), seconds)
        for got, sent in zip(pool.map(mark, work), work, strict=True):
            assert np.array_equal(got[1:], sent[1:])
    return rate


def tiny_task_rate(make_pool: Callable[[], Any], seconds: float) -> float:
    with make_pool() as pool:
        return rate_of(lambda: sum(pool.map(abs, [-1] * 2000)), seconds)


# Data loaders.


def tokens() -> list[Any]:
    import torch

    ids = torch.randint(50_000, (STOCK, 512))
    return [{"input_ids": row, "attention_mask": row % 2, "labels": row + 1} for row in ids] * 40


def images() -> list[Any]:
    import torch

    return [(torch.rand(3, 224, 224), label) for label in range(STOCK)] * 4


def loader_rate(make_samples: Callable[[], list[Any]], options: Any, seconds: float) -> float:
    import torch

    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(
        make_samples(), 32, num_workers=WORKERS, persistent_workers=True, **options
    )

    def run_epoch() -> int:
        for batch in loader:
            for tensor in batch.values() if type(batch) is dict else batch:
                tensor.view(-1)[:: 4096 // tensor.itemsize].sum()
        return len(loader.dataset)

    return rate_of(run_epoch, seconds)


def _comparisons() -> Iterator[tuple[str, Any, dict[str, tuple[Any, float | None]]]]:
    """The work, our trial, and each peer's trial with our target against it."""
    for processes in (1, 4):
        traffic = Traffic(dicts, 20_000 // processes, processes=processes)
        trial = partial(_queue_trial, traffic)
        peers: Any = {
            "Queue": (trial(standard_queue), 5),
            "faster-fifo": (trial(faster_fifo_queue), 1),
        }
        yield f"Queue: dicts, {processes} to {processes}", trial(our_queue), peers
    for work, stock, peer, target in [
        ("1080p frames", frames, "Queue", 10),
        ("1080p tensors", fresh_tensors, "torch's Queue", 3),
    ]:
        trial = partial(_queue_trial, Traffic(stock, 40, maxsize=4))
        yield f"Queue: {work}", trial(our_queue), {peer: (trial(standard_queue), target)}
    for work, rate, our_kind, peer, kind, target in [
        ("Executor: 1080p frames", frame_map_rate, our_executor, "standard", standard_executor, 6),
        ("Pool.map: 1080p frames", frame_map_rate, our_pool, "standard", standard_pool, 6),
        ("Executor: tiny tasks", tiny_task_rate, our_executor, "standard", standard_executor, 2),
    ]:
        yield work, partial(rate, our_kind), {peer: (partial(rate, kind), target)}
    for work, samples, collate in [("tokens", tokens, None), ("images", images, ours.collate)]:
        options = {"multiprocessing_context": ours.get_context("fork"), "collate_fn": collate}
        theirs = partial(loader_rate, samples, {"multiprocessing_context": "fork"})
        yield (
            f"DataLoader: {work}",
            partial(loader_rate, samples, options),
            {"torch's": (theirs, 2)},
        )


def _queue_trial(traffic: Traffic, make_queue: Callable[[int], Any]) -> Callable[[float], float]:
    return partial(queue_rate, make_queue, traffic)


def _run(prefixes: tuple[str, ...], settings: Settings) -> Iterator[Row]:
    for work, our_trial, peers in _comparisons():
        if not work.startswith(prefixes):
            continue
        trials = {"ours": our_trial} | {name: trial for name, (trial, _) in peers.items()}
        rates = settings.interleave(
            {
                name: partial(in_fresh_process, each, settings.seconds)
                for name, each in trials.items()
            }
        )
        for name, (_, target) in peers.items():
            yield Row(work, "/s", rates["ours"][0], name, rates[name][0], "at least", target)


def run_queues(settings: Settings) -> Iterator[Row]:
    """msgxfer.multiprocessing's Queue beside the standard one, torch's and faster-fifo."""
    return _run(("Queue",), settings)


def run_pools(settings: Settings) -> Iterator[Row]:
    """msgxfer.multiprocessing's executor and Pool beside the standard ones."""
    return _run(("Executor", "Pool"), settings)


def run_loaders(settings: Settings) -> Iterator[Row]:
    """A DataLoader on msgxfer.multiprocessing's context, and on torch's own."""
    return _run(("DataLoader",), settings)
