"""Times messages that are sent without waiting for replies. Both sides are here.

The client sends a run of messages and then `None`. The server answers with a receipt,
`{"messages": COUNT, "bytes": COUNT}`, and then sends the run's last message back.
"""

import time
from dataclasses import dataclass
from typing import Any

import msgxfer
from msgxfer.cli.errors import CommandError
from msgxfer.cli.messages import array_bytes, require_unchanged
from msgxfer.cli.trial import Trial


@dataclass(frozen=True)
class StreamResult:
    """What the server counted, in the time from the first send until its receipt came."""

    nbytes: int
    messages: int
    bytes_received: int
    seconds: float
    messages_per_second: float
    bytes_per_second: float


async def receive_run(endpoint: msgxfer.Endpoint, asked_for: str | None) -> None:
    count = nbytes = 0
    last = None
    while (message := await endpoint.recv(device=asked_for)) is not None:
        count += 1
        nbytes += array_bytes(message)
        last = message
    await endpoint.send({"messages": count, "bytes": nbytes})
    await endpoint.send(last)


async def measure(trial: Trial) -> StreamResult:
    for duration in trial.warm_ups:
        await _end_run(trial, *await _send_for(trial, duration, 0))
    count = 0
    start = time.perf_counter()
    while (stretch := trial.next_stretch(time.perf_counter() - start, count)) is not None:
        count, last = await _send_for(trial, stretch, count)
    seconds = await _end_run(trial, count, last) - start
    total = count * trial.nbytes
    return StreamResult(trial.nbytes, count, total, seconds, count / seconds, total / seconds)


async def _send_for(trial: Trial, duration: float, count: int) -> tuple[int, Any]:
    """Send for `duration`, at least once, and return the new count and the last message."""
    endpoint, messages = trial.endpoint, trial.messages
    deadline = time.perf_counter() + duration
    while True:
        await endpoint.send(message := next(messages))
        count += 1
        if time.perf_counter() >= deadline:
            return count, message


async def _end_run(trial: Trial, count: int, last: Any) -> float:
    """Check that the whole run has arrived, and return when that was known."""
    await trial.endpoint.send(None)
    receipt = await trial.endpoint.recv()
    end = time.perf_counter()
    match receipt:
        case {"messages": int(arrived), "bytes": int(nbytes)}:
            if (arrived, nbytes) != (count, count * trial.nbytes):
                raise CommandError(
                    f"{count:,} messages of {count * trial.nbytes:,} bytes in all were sent, "
                    f"but the server counted {arrived:,} of {nbytes:,}"
                )
        case _:
            raise CommandError("the server didn't say how much of the stream had arrived")
    await require_unchanged(last, await trial.endpoint.recv(device=trial.asked_for))
    return end
