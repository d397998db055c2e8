"""The receiving half: answering for each stretch, and copying its chunks straight into place."""

from collections import deque
from concurrent.futures import Future
from typing import Any

from msgxfer.errors import DeviceError, ProtocolError, describe_os_error
from msgxfer.gpu import copies, outboxes
from msgxfer.gpu.mappings import Lease
from msgxfer.payload import GPU
from msgxfer.protocol.channel import ChannelContext
from msgxfer.protocol.incoming import Incoming
from msgxfer.sink import Sink
from msgxfer.system.reactor import Timer
from msgxfer.transports.chunk_counts import HeardChunks
from msgxfer.transports.shm.doorbell import Doorbell
from msgxfer.transports.shm.gpu import records as gpu
from msgxfer.transports.shm.gpu.account import Account
from msgxfer.transports.shm.gpu.habit import Habit

# While a receive waits for its stream, the host buffers this much, and the send can return.
_BUFFERED_BYTES = 8 * 2**20
# A receiver that awaits something else between two receives is usually back within this.
PATIENCE_SECONDS = 0.005
# A late receive can still redirect a message that has come no further than twice this.
_DECLINED_BYTES = 2 * 2**20


class _Stretch:
    """From a question to its commit."""

    def __init__(self, message: Incoming, nbytes: int, name: bytes) -> None:
        self.message = message
        self.nbytes = nbytes
        self.name = name
        # None while an answer is owed.
        self.verdict: int | None = None
        # Runs while a receive is waited for.
        self.timer: Timer | None = None
        self.is_overdue = False
        # Whether the message has had its chance of GPU memory.
        self.is_placed = bool(message.filled)
        self.attaching: Future[Lease] | None = None
        # The sink and the region that the last answer was for.
        self.sink: Sink | None = None
        self.region: Any = None
        self.lease: Lease | None = None
        # How many bytes were asked for, have been announced, and are in place.
        self.wanted = self.announced = self.taken = 0
        # Each with its size.
        self.copies: deque[tuple[copies.Copy, int]] = deque()


class Receiving:
    def __init__(self, context: ChannelContext, doorbell: Doorbell, account: Account) -> None:
        self._context = context
        self._doorbell = doorbell
        self._account = account
        self._chunks = HeardChunks(context.controls, gpu.GPU_ACK)
        self._stretch: _Stretch | None = None
        self._questions = 0
        self._habit = Habit()

    def on_record(self, kind: int, value: int, body: bytes, message: Incoming | None) -> bool:
        """Return whether a stretch is under way."""
        stretch = self._stretch
        if kind == gpu.GPU_ASK:
            self._on_question(value, body, message)
        elif stretch is None or stretch.verdict is None:
            raise ProtocolError("a GPU record comes before its question was answered")
        elif kind == gpu.GPU_OUTBOX:
            self._on_outbox(stretch, value, body)
        elif kind == gpu.GPU_CHUNK:
            self._on_chunk(stretch, value, body)
        else:
            self._on_commit(stretch, bool(value), gpu.unpack_reason(body))
        self.advance()
        return self._stretch is not None

    def advance(self) -> bool:
        """Go on until only waiting is left, and return whether anything changed."""
        has_changed = False
        while self._step():
            has_changed = True
        return has_changed

    def stop(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch is not None:
            if stretch.timer is not None:
                stretch.timer.cancel()
            self._drop_chunks(stretch)

    def _step(self) -> bool:
        stretch = self._stretch
        if stretch is None:
            return False
        try:
            if stretch.verdict is None:
                return self._decide(stretch)
            return bool(stretch.copies) and self._collect(stretch)
        except (RuntimeError, DeviceError) as error:
            self._refuse(stretch, f"the receiver couldn't use the sender's outbox: {error}")
            return True

    def _on_question(self, nbytes: int, body: bytes, message: Incoming | None) -> None:
        if message is None or message.header_left or not nbytes:
            raise ProtocolError("a GPU record belongs to no payload")
        message.check_room(nbytes)
        self._questions += 1
        self._stretch = _Stretch(message, nbytes, *gpu.fields_of(gpu.ASK_BODY, body))
        message.is_in_channel = True

    def _decide(self, stretch: _Stretch) -> bool:
        if stretch.attaching is not None:
            if not stretch.attaching.done():
                return False
            if (error := stretch.attaching.exception()) is not None:
                raise RuntimeError(error)  # The future's own would keep this frame in a cycle.
        message = stretch.message
        if not (stretch.is_placed or self._place(stretch)):
            return False
        if not_for_gpu := min(_distance_to_gpu(message), stretch.nbytes):
            if _may_yet_be_redirected(message, not_for_gpu):
                not_for_gpu = _DECLINED_BYTES
            return self._decline(stretch, not_for_gpu, "no receive was waiting for it on a GPU")
        region: Any = message.next_region()
        nbytes = min(stretch.nbytes, region.nbytes - region.filled)
        if not self._doorbell.is_peer_same_user():
            raise RuntimeError("the two processes belong to different users")
        if not region.gate.poll_for(self._context.spin):
            if message.payload_size <= _BUFFERED_BYTES:
                return self._decline(stretch, nbytes, "the receiver's stream was busy")
            region.notify(self._context.retry)
            return False
        if not region.may_fetch():
            region.notify(self._context.retry)
            return False
        stretch.sink, stretch.region = message.sink, region
        stretch.lease = outboxes.of_peer(stretch.name, region.run.device)
        if stretch.lease is None:
            self._answer(stretch, gpu.SHOW, 0)
        else:
            stretch.wanted = nbytes
            self._answer(stretch, gpu.TAKE, nbytes)
        return True

    def _place(self, stretch: _Stretch) -> bool:
        """Return False while it is worth waiting for a receive."""
        message, retry = stretch.message, self._context.retry

        def give_up() -> None:
            stretch.is_overdue = True
            retry()

        if message.sink is not None:
            self._habit.note(message)
        elif stretch.is_overdue:
            self._habit.land(message)
        elif message.failure is None:
            if stretch.timer is None:
                stretch.timer = self._context.reactor.call_later(PATIENCE_SECONDS, give_up)
            return False
        if stretch.timer is not None:
            stretch.timer.cancel()
        stretch.timer, stretch.is_placed = None, True
        return True

    def _on_outbox(self, stretch: _Stretch, nbytes: int, body: bytes) -> None:
        if stretch.verdict != gpu.SHOW or nbytes < outboxes.PATTERN_BYTES:
            raise ProtocolError("it passed an outbox that wasn't asked for, or is too small")
        stretch.name, uuid = gpu.fields_of(gpu.OUTBOX_BODY, body)
        try:
            passed = self._doorbell.take(gpu.DOORBELL_BYTE, "GPU memory")
        except OSError as error:
            self._refuse(
                stretch, f"the receiver couldn't take a descriptor: {describe_os_error(error)}"
            )
            return
        if len(passed.numbers) != 1:
            passed.close()
            raise ProtocolError("an outbox came with more or less than one descriptor")
        run, retry = stretch.region.run, self._context.retry
        stretch.verdict = None
        stretch.attaching = outboxes.attach(
            passed, stretch.name, uuid, nbytes, run.device, run.is_tensor
        )
        stretch.attaching.add_done_callback(lambda _: retry())

    def _on_chunk(self, stretch: _Stretch, size: int, body: bytes) -> None:
        [offset], lease = gpu.fields_of(gpu.CHUNK_BODY, body), stretch.lease
        room = 0 if lease is None else lease.mapping.nbytes - offset
        self._chunks.on_chunk(size, min(stretch.wanted - stretch.announced, room))
        assert lease is not None
        ahead = stretch.announced - stretch.taken
        stretch.announced += size
        if stretch.verdict == gpu.STOP:
            self._chunks.acknowledge()
        elif stretch.message.sink is not stretch.sink:
            self._refuse(stretch, "")
        else:
            copy = stretch.region.fetch(outboxes.window(lease, offset, size), ahead)
            stretch.copies.append((copy, size))

    def _collect(self, stretch: _Stretch) -> bool:
        copy, size = stretch.copies[0]
        if stretch.message.sink is not stretch.sink:
            # Its receive was cancelled. The sender will ask again from where that had come to.
            self._refuse(stretch, "")
            return True
        if not copy.poll_for(self._context.spin):
            copy.then(self._context.retry)
            return False
        if copy.error is not None:
            raise copies.failure(copy.error)
        stretch.copies.popleft()
        stretch.message.advance(size)
        stretch.taken += size
        self._chunks.acknowledge()
        return True

    def _on_commit(self, stretch: _Stretch, is_failure: bool, reason: str) -> None:
        self._chunks.on_commit()
        self._stretch, stretch.message.is_in_channel = None, False
        self._account.carried(stretch.message, stretch.taken)
        if reason:
            self._account.fell_back(reason, is_failure)

    def _decline(self, stretch: _Stretch, nbytes: int, reason: str) -> bool:
        self._account.fell_back(reason, False)
        self._answer(stretch, gpu.DECLINE, nbytes, reason)
        return True

    def _refuse(self, stretch: _Stretch, failure: str) -> None:
        """Take no more of the stretch. The answer must come before the acknowledgements."""
        if failure:
            self._account.fell_back(failure, True)
        self._answer(stretch, gpu.STOP, stretch.taken, failure)
        self._drop_chunks(stretch)

    def _drop_chunks(self, stretch: _Stretch) -> None:
        if stretch.copies:
            stretch.copies.clear()
            stretch.region.stop_fetching()
        while self._chunks.unacknowledged:
            self._chunks.acknowledge()

    def _answer(self, stretch: _Stretch, verdict: int, nbytes: int, reason: str = "") -> None:
        stretch.verdict = verdict
        body = gpu.ANSWER_BODY.pack(self._questions, verdict) + gpu.pack_reason(reason)
        self._context.controls.add(gpu.GPU_ANSWER, b"", nbytes, body)


def _distance_to_gpu(message: Incoming) -> int:
    """How many of its next bytes come before a place on a GPU that is worth a stretch."""
    distance = 0
    for region in () if message.sink is None else message.sink.regions:
        left = region.nbytes - region.filled
        if region.kind == GPU and left >= gpu.LEAST_STRETCH:
            return distance
        distance += left
    return message.payload_size


def _may_yet_be_redirected(message: Incoming, nbytes: int) -> bool:
    """Whether to decline only the start of `nbytes`, and be asked about the rest again."""
    is_on_host = message.sink is None or message.sink.target is None
    is_early = message.filled <= _DECLINED_BYTES and message.failure is None
    return is_on_host and is_early and nbytes >= _DECLINED_BYTES + gpu.LEAST_STRETCH
