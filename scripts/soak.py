"""Mix sizes, tags, streams, cancellations, closes and kills on every transport, and check it all.

    python scripts/soak.py [--seconds 180] [--seed 0] [--loop uvloop]

One hub listens, and worker processes come and go. The run fails on any wrong, lost or late
message, and if the hub's memory or descriptors grow. It needs the test requirements.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import msgxfer
from tests.support.data import MiB, pattern
from tests.support.leaks import open_descriptors
from tests.support.processes import Child, start_fork_server
from tests.support.transports import ADDRESSES, LOOPS, Transport, write_certificates

TAGS = [None, 7, ("a", 1)]
WINDOWS = [0, 50_000, 8 * MiB]
STAMP_BYTES = 24
SAMPLES = 24
# Buffers in flight make resident memory swing by tens of MiB.
TOLERATED_GROWTH = 48 * MiB


class Flow:
    """One tag of one connection, in both directions.

    A message carries its number, and that of the last one before it whose `send` returned. So
    its receiver can tell a cancelled message, which may be missing, from a lost one.
    """

    def __init__(self, ep, tag, dice, counts):
        self.ep, self.tag, self.dice, self.counts = ep, tag, dice, counts
        self.started = self.returned = self.received = 0
        self.has_heard_the_last = False

    async def send_until(self, deadline):
        while time.monotonic() < deadline:
            async with self._maybe_cancelled("sends cancelled"):
                await self._send(is_last=False)
        await self._send(is_last=True)

    async def receive_all(self):
        while True:
            async with self._maybe_cancelled("receives cancelled"):
                self._check(await self._receive())
            if self.dice.random() < 0.02:
                await asyncio.sleep(0.03)

    async def _send(self, is_last):
        self.started += 1
        size = STAMP_BYTES + int(2 ** self.dice.uniform(0, self.dice.choice([10, 17, 22])))
        data = pattern(size, self.started)
        data[:STAMP_BYTES].view("<u8")[:] = self.started, self.returned, is_last
        message = np.repeat(data, 2)[::2] if self.dice.random() < 0.1 else data
        try:
            await self.ep.send({"data": message} if self.dice.random() < 0.2 else message, self.tag)
        finally:
            message[:] = 0
        self.returned = self.started

    async def _receive(self):
        if self.dice.random() < 0.3 and (shape := (await self.ep.probe(self.tag)).shape):
            # What was probed may be withdrawn, and the next message has another size.
            with contextlib.suppress(msgxfer.BufferMismatch):
                return await self.ep.recv_into(np.empty(shape, np.uint8), self.tag)
        message = await self.ep.recv(self.tag)
        return message["data"] if isinstance(message, dict) else message

    def _check(self, data):
        number, returned, self.has_heard_the_last = data[:STAMP_BYTES].view("<u8").tolist()
        assert number > self.received, f"{self.ep}: message {number} is late or repeated"
        assert returned <= self.received, f"{self.ep}: message {returned} is lost"
        expected = pattern(data.size, number)[STAMP_BYTES:]
        assert np.array_equal(data[STAMP_BYTES:], expected), f"{self.ep}: {number} is damaged"
        self.received = number
        self.counts.update(messages=1, bytes=data.size)

    @contextlib.asynccontextmanager
    async def _maybe_cancelled(self, name):
        try:
            async with asyncio.timeout(self.dice.choice([None] * 5 + [0, 0.001, 0.005])):
                yield
        except TimeoutError:
            self.counts[name] += 1
        except msgxfer.BufferTorn as error:  # The sender withdrew what was filling `out`.
            if isinstance(error, ConnectionError):
                raise


def generate(sizes):
    for seed, size in enumerate(sizes):
        data = pattern(size, seed)
        yield data
        data[:] = 0


async def generate_async(sizes):
    for data in generate(sizes):
        yield data


async def read_streams(ep, dice, counts):
    """Some to their end, and some until the reader leaves or its time is up."""
    while True:
        count = dice.randrange(60)
        sizes = [int(2 ** dice.uniform(0, dice.choice([10, 10, 10, 21]))) for _ in range(count)]
        wanted, seed = dice.choice([count + 1, dice.randrange(1, 60)]), 0
        try:
            async with asyncio.timeout(dice.choice([None, None, 0.001, 0.005])):
                async for data in ep.stream(sizes, dice.choice(["plain", "async"])):
                    assert np.array_equal(data, pattern(sizes[seed], seed)), f"{ep}: a bad item"
                    seed += 1
                    if seed == wanted:
                        break
            assert seed == min(wanted, count), f"{ep}: a stream ended early"
        except TimeoutError:
            counts["streams cancelled"] += 1
        counts["items"] += seed


async def converse(ep, dice, counts, seconds=None):
    """Send and receive on every tag: for `seconds` and then close, or until the peer ends it."""
    flows = [Flow(ep, tag, dice, counts) for tag in TAGS]
    deadline = time.monotonic() + (seconds or float("inf"))

    async def send_and_close():
        await asyncio.gather(*[flow.send_until(deadline) for flow in flows])
        await ep.close()

    calls = [send_and_close(), *[flow.receive_all() for flow in flows]]
    calls += [ep.serve(generate, "plain"), ep.serve(generate_async, "async")]
    calls += [read_streams(ep, dice, counts) for _ in range(2)]
    endings = await asyncio.gather(*map(_until_the_end, calls))
    if msgxfer.ConnectionLost in endings:
        assert seconds is None, f"{ep}: the hub looked dead"
        counts["losses"] += 1
    else:
        assert seconds or all(flow.has_heard_the_last for flow in flows), f"{ep}: a lossy close"
        counts["clean closes"] += 1


async def _until_the_end(call):
    try:
        await call
    except (msgxfer.EndpointClosed, msgxfer.ConnectionLost, msgxfer.Unavailable) as ending:
        return msgxfer.ConnectionLost if isinstance(ending, msgxfer.ConnectionLost) else None


async def work(parent, doors, seed, seconds=None):
    """Make one short connection after another, or one that lasts for `seconds`."""
    dice = random.Random(seed)
    while True:
        transport, address = dice.choice(doors)
        options = transport.connect_options | {"max_buffered": dice.choice(WINDOWS)}
        duration = seconds or dice.uniform(0.01, 0.6)
        async with asyncio.timeout(duration + 60), msgxfer.connect(address, **options) as ep:
            await converse(ep, dice, Counter(), duration)
        if seconds:
            return


async def keep_killing(doors, dice, deadline, counts):
    while time.monotonic() < deadline:
        worker = Child(work, doors, dice.random())
        try:
            # A worker only ever tells of its failure.
            async with asyncio.timeout(dice.uniform(0.05, 3)):
                await worker.hear()
        except TimeoutError:
            counts["kills"] += 1
        finally:
            worker.dispose()


async def stay_connected(doors, seed, seconds):
    worker = Child(work, doors, seed, seconds)
    try:
        await worker.hear()
    finally:
        worker.dispose()


async def watch(seconds, counts):
    """Return samples of resident memory."""
    samples = []
    for index in range(1, SAMPLES + 1):
        await asyncio.sleep(seconds / SAMPLES)
        samples.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096)
        print(
            f"{index * seconds / SAMPLES:5.0f} s  {samples[-1] / MiB:5.0f} MiB  "
            f"{len(open_descriptors()):3} descriptors  {counts['messages']:9,} messages",
            flush=True,
        )
    return samples


async def soak(directory, seconds, seed):
    dice, counts = random.Random(seed), Counter()
    failure = asyncio.get_running_loop().create_future()

    async def handler(ep):
        try:
            await converse(ep, dice, counts)
        except Exception as error:
            failure.set_exception(error)

    async def raise_any_failure():
        await failure

    async with contextlib.AsyncExitStack() as listeners:
        doors = []
        for transport in [Transport(name, directory) for name in ADDRESSES]:
            for window in WINDOWS:
                options = transport.listen_options | {"max_buffered": window}
                listener = msgxfer.listen(transport.new_address(), handler, **options)
                doors.append((transport, (await listeners.enter_async_context(listener)).address))
        before = len(open_descriptors())
        async with asyncio.TaskGroup() as tasks:
            guard = tasks.create_task(raise_any_failure())
            deadline = time.monotonic() + seconds
            jobs = [keep_killing(doors, dice, deadline, counts) for _ in range(2)]
            jobs += [stay_connected(doors[:1], seed, seconds), watch(seconds, counts)]
            *_, samples = await asyncio.gather(*map(tasks.create_task, jobs))
            await asyncio.sleep(1)
            guard.cancel()
        return counts, samples, len(open_descriptors()) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--loop", choices=LOOPS, default="asyncio")
    arguments = parser.parse_args()
    start_fork_server()
    with (
        tempfile.TemporaryDirectory() as name,
        asyncio.Runner(loop_factory=LOOPS[arguments.loop]) as runner,
    ):
        write_certificates(Path(name))
        counts, samples, leaked = runner.run(soak(Path(name), arguments.seconds, arguments.seed))
    # The first quarter warms up.
    quarter = SAMPLES // 4
    early, late = map(statistics.median, (samples[quarter : 2 * quarter], samples[-quarter:]))
    print(", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())))
    print(
        f"memory went from {early / MiB:.0f} to {late / MiB:.0f} MiB; {leaked} descriptors leaked"
    )
    if leaked > 0 or late - early > TOLERATED_GROWTH or not counts["clean closes"]:
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
