"""The sending half: asking about each stretch, and copying it into the outbox a slot at a time."""

import os
from collections import deque
from concurrent.futures import Future
from time import monotonic
from typing import Any

from msgxfer.errors import DeviceError, ProtocolError
from msgxfer.gpu import copies, outboxes
from msgxfer.gpu.mappings import Lease
from msgxfer.gpu.source import DeviceSource
from msgxfer.protocol.channel import ChannelContext
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.records import control
from msgxfer.protocol.wire import Contiguous
from msgxfer.system.reactor import Timer
from msgxfer.transports.chunk_counts import SentChunks
from msgxfer.transports.shm.doorbell import Doorbell
from msgxfer.transports.shm.gpu import records as gpu
from msgxfer.transports.shm.gpu.account import Account

# After a failure the channel isn't tried for so long. A full GPU may have room again by then.
PAUSE_SECONDS = 10.0
# Other connections' peers may be stuck, so an outbox that stands still isn't waited for.
_PATIENCE_SECONDS = 0.25
_TOO_SHORT = f"neighbouring GPU arrays added up to less than {gpu.LEAST_STRETCH // 1024} KiB"


class _Stretch:
    """From a question to its commit."""

    def __init__(self, outgoing: Outgoing, source: DeviceSource) -> None:
        self.outgoing = outgoing
        self.source = source
        self.lease = outboxes.own(source.run.device)
        # None until the peer has answered.
        self.verdict: int | None = None
        self.making: Future[Lease] | None = None
        # How many bytes the peer takes, and how many have been started on and announced.
        self.wanted = self.started = self.announced = 0
        # How many count, if that is fewer than were announced.
        self.taken: int | None = None
        # Each with its slot.
        self.copies: deque[tuple[copies.Copy, int]] = deque()
        # How many bytes after it go on the wire with no further question.
        self.then_on_wire = 0
        self.commit = control(gpu.GPU_COMMIT)


class Sending:
    def __init__(self, context: ChannelContext, doorbell: Doorbell, account: Account) -> None:
        self._context = context
        self._doorbell = doorbell
        self._account = account
        self._chunks = SentChunks(gpu.GPU_CHUNK)
        # The slots of the chunks that aren't acknowledged, even if their message was withdrawn.
        self._lent: deque[tuple[Lease, int]] = deque()
        self._stretch: _Stretch | None = None
        self._questions = 0
        self._paused_until = 0.0
        self._failure = ""
        self._timer: Timer | None = None

    def step(self, outgoing: Outgoing, records: list[Contiguous]) -> bool:
        """Return False if the next bytes are the wire's."""
        if self._stretch is not None:
            outgoing.stalled = not self._advance(self._stretch, records)
            return True
        source = outgoing.parts.first()
        if type(source) is memoryview:
            return False
        if type(source) is DeviceSource and source.is_paused():
            if self._is_worth_asking(source):
                self._ask(outgoing, source, records)
                return True
            source.pause_after(source.left)
        # Left to the wire, the end of one source would lead straight into the next.
        outgoing.read_source(self._context.retry)
        return True

    def on_answer(self, nbytes: int, body: bytes) -> None:
        size = gpu.ANSWER_BODY.size
        number, verdict = gpu.fields_of(gpu.ANSWER_BODY, body[:size])
        stretch, reason = self._stretch, gpu.unpack_reason(body[size:])
        if not 0 < number <= self._questions:
            raise ProtocolError("a GPU record answers a question that wasn't asked")
        if stretch is None or number < self._questions:  # Its message was withdrawn.
            return
        if verdict == gpu.STOP and nbytes <= stretch.announced and stretch.taken is None:
            stretch.taken, stretch.wanted = nbytes, stretch.announced
            self._stop_copies(stretch)
            if reason:
                self._fail(stretch, reason)
        elif stretch.verdict is not None or verdict >= gpu.STOP or nbytes > stretch.source.left:
            raise ProtocolError("a GPU record answers out of turn, or for too many bytes")
        elif verdict == gpu.TAKE and nbytes and stretch.lease is not None:
            stretch.wanted = nbytes
        elif verdict == gpu.DECLINE and nbytes:
            stretch.then_on_wire = nbytes
            self._account.fell_back(reason, False)
        elif verdict != gpu.SHOW:
            raise ProtocolError("a GPU record answers for no bytes, or takes from no outbox")
        stretch.verdict, stretch.outgoing.stalled = verdict, False

    def on_acknowledgement(self, count: int) -> None:
        for _ in range(self._chunks.on_acknowledgement(count)):
            _give_back(*self._lent.popleft())
        if self._stretch is not None:
            self._stretch.outgoing.stalled = False

    def is_waiting_for_peer(self) -> bool:
        stretch = self._stretch
        return stretch is not None and (stretch.verdict is None or bool(self._lent))

    def progress(self) -> int:
        return 0 if self._stretch is None else self._stretch.announced

    def stop(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch is not None:
            self._stop_copies(stretch)
        if self._timer is not None:
            self._timer.cancel()

    def close(self) -> None:
        self.stop()
        # The peer may still read them, but it will deliver nothing that wasn't committed.
        while self._lent:
            _give_back(*self._lent.popleft())

    def _is_worth_asking(self, source: DeviceSource) -> bool:
        if source.left < gpu.LEAST_STRETCH:
            self._account.fell_back(_TOO_SHORT, False)
            return False
        if monotonic() < self._paused_until:
            self._account.fell_back(self._failure, True)
            return False
        # Whoever has the outbox can read what goes to this process's other peers.
        if not self._doorbell.is_peer_same_user():
            self._account.fell_back("the two processes belong to different users", True)
            return False
        return True

    def _ask(self, outgoing: Outgoing, source: DeviceSource, records: list[Contiguous]) -> None:
        stretch = self._stretch = _Stretch(outgoing, source)
        self._questions += 1
        name = b"" if stretch.lease is None else stretch.lease.mapping.name
        records.append(control(gpu.GPU_ASK, b"", source.left, gpu.ASK_BODY.pack(name)))
        outgoing.is_in_channel = outgoing.stalled = True

    def _advance(self, stretch: _Stretch, records: list[Contiguous]) -> bool:
        """Return False if only waiting is left."""
        if stretch.verdict is None:
            return False
        try:
            if stretch.verdict == gpu.SHOW:
                return self._show(stretch, records)
            if stretch.announced < stretch.wanted:
                return self._send_chunk(stretch, records)
        except (RuntimeError, DeviceError) as error:
            reason = f"the sender's outbox failed: {error}"
            self._fail(stretch, reason)
            self._cut_short(stretch, reason, True)
        if self._lent and stretch.announced:
            return False
        self._commit(stretch, records)
        return True

    def _show(self, stretch: _Stretch, records: list[Contiguous]) -> bool:
        if stretch.lease is None:
            if stretch.making is None:
                run, retry = stretch.source.run, self._context.retry
                stretch.making = outboxes.make(run.device, run.is_tensor)
                stretch.making.add_done_callback(lambda _: retry())
            if not stretch.making.done():
                return False
            if (error := stretch.making.exception()) is not None:
                raise RuntimeError(error)  # The future's own would keep this frame in a cycle.
            stretch.lease = stretch.making.result()
        outbox = stretch.lease.mapping
        uuid = outbox.device.driver.uuid_of(outbox.device.index)
        descriptor = outbox.export()
        try:
            if not self._doorbell.give(gpu.DOORBELL_BYTE, [descriptor]):
                raise RuntimeError("its descriptor couldn't be passed")
        finally:
            os.close(descriptor)
        body = gpu.OUTBOX_BODY.pack(outbox.name, uuid)
        records.append(control(gpu.GPU_OUTBOX, b"", outbox.nbytes, body))
        stretch.verdict = None
        return False

    def _send_chunk(self, stretch: _Stretch, records: list[Contiguous]) -> bool:
        source, lease, retry = stretch.source, stretch.lease, self._context.retry
        assert lease is not None
        while stretch.started < stretch.wanted and len(stretch.copies) < self._chunks.room():
            if (slot := lease.mapping.take(retry)) is None:
                break
            size = min(stretch.wanted - stretch.started, lease.mapping.slot_bytes)
            try:
                copy = source.copy_to(outboxes.window(lease, slot, size), stretch.started)
            except BaseException:
                _give_back(lease, slot)
                raise
            stretch.copies.append((copy, slot))
            stretch.started += size
        if not stretch.copies:
            return not self._lent and self._tires_of_waiting(stretch, lease.mapping)
        copy, slot = stretch.copies[0]
        if not copy.poll_for(self._context.spin):
            copy.then(retry)
            return False
        if copy.error is not None:
            raise copies.failure(copy.error)
        self._lent.append((lease, stretch.copies.popleft()[1]))
        self._chunks.announce(records, copy.buffer.nbytes, gpu.CHUNK_BODY.pack(slot))
        stretch.announced += copy.buffer.nbytes
        return True

    def _tires_of_waiting(self, stretch: _Stretch, outbox: Any) -> bool:
        patience = outbox.moved_at + _PATIENCE_SECONDS - monotonic()
        if patience <= 0:
            reason = "the sender's outbox is full of what its other peers haven't taken"
            self._account.fell_back(reason, False)
            self._cut_short(stretch, reason, False)
            return True
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._context.reactor.call_later(patience, self._context.retry)
        return False

    def _fail(self, stretch: _Stretch, reason: str) -> None:
        self._failure, self._paused_until = reason, monotonic() + PAUSE_SECONDS
        stretch.then_on_wire = stretch.source.left
        self._account.fell_back(reason, True)

    def _cut_short(self, stretch: _Stretch, reason: str, is_failure: bool) -> None:
        """End with what has been announced, and tell the peer why."""
        self._stop_copies(stretch)
        stretch.wanted, stretch.then_on_wire = stretch.announced, stretch.source.left
        stretch.verdict = gpu.TAKE
        stretch.commit = control(gpu.GPU_COMMIT, b"", is_failure, gpu.pack_reason(reason))

    def _commit(self, stretch: _Stretch, records: list[Contiguous]) -> None:
        outgoing, source = stretch.outgoing, stretch.source
        taken = stretch.announced if stretch.taken is None else stretch.taken
        source.skip(taken)
        source.pause_after(min(stretch.then_on_wire, source.left))
        outgoing.left -= taken
        outgoing.is_in_channel = False
        self._account.carried(outgoing, taken)
        records.append(stretch.commit)
        self.stop()

    def _stop_copies(self, stretch: _Stretch) -> None:
        while stretch.copies:
            copy, slot = stretch.copies.pop()
            copy.stop()
            assert stretch.lease is not None
            _give_back(stretch.lease, slot)


def _give_back(lease: Lease, slot: int) -> None:
    lease.mapping.give_back(slot)
