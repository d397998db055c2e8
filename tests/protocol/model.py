"""Two sessions back to back, driven as endpoints drive them, and checked against the promises.

The model itself is only lists of the calls that were made. It knows nothing of credit or offers.
"""

import contextlib
import itertools
import math

import numpy as np

from msgxfer.errors import BufferMismatch, ConnectionLost, EndpointClosed
from msgxfer.protocol.inbox import Probe, new_receive
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.operation import NEVER
from msgxfer.protocol.session import Ending
from msgxfer.protocol.wire import StreamEnded
from msgxfer.sink import Copy
from msgxfer.tags import decode_tag, encode_tag
from tests.protocol.model_requests import Exchanges
from tests.protocol.wires import MemoryWire, Pipe, make_session
from tests.support import frames
from tests.support.data import pattern
from tests.support.frames import encode, make_target

ANY = "any tag"
SCRIBBLE = 0xEE
LEAST_OVERHEAD = 1024

# What has become of a send. A cancelled one may arrive or not, and a failed one must not.
WAITING, RETURNED, CANCELLED, FAILED = "waiting", "returned", "cancelled", "failed"


class HaltingSource:
    """Gives a payload in pieces, each a record of its own, and isn't ready before some."""

    def __init__(self, data, callbacks):
        step = max(len(data) // 3, 1)
        pieces = [data[start : start + step] for start in range(0, len(data), step)]
        self._pieces = [None, pieces[0], None, *pieces[1:], memoryview(b"")]
        self._callbacks = callbacks

    def ready(self):
        return self._pieces[0] is not None

    def read(self):
        return self._pieces.pop(0) if self.ready() else None

    def notify(self, callback):
        def become_ready():
            if self._pieces[:1] == [None]:
                del self._pieces[0]
            callback()

        self._callbacks.append(become_ready)

    def close(self):
        self._pieces = []


class Send:
    def __init__(self, number, tag, nbytes):
        self.number, self.tag, self.nbytes = number, tag, nbytes
        self.obj = self.make()
        self.outgoing = None
        self.state = WAITING
        self.was_asked_for = False

    def make(self):
        return pattern(self.nbytes, self.number) if self.nbytes else f"message {self.number}"

    def equals(self, obj):
        sent = self.make()
        return type(obj) is type(sent) and np.array_equal(obj, sent)

    def end(self, state):
        self.state = state
        if self.nbytes:
            self.obj[:] = SCRIBBLE


class Call:
    """A receive or a probe."""

    def __init__(self, tag, operation, out=None):
        self.tag, self.operation, self.out = tag, operation, out
        self.is_copying = False
        # Receives that had their messages already when its own was withdrawn.
        self.fairly_passed_by = []

    def matches(self, tag):
        return self.tag in (ANY, tag)


class Side:
    def __init__(self, wire, window, peer_window, numbers, chunk_bytes):
        self.wire, self.window, self.peer = wire, window, None
        self.session = make_session(
            wire,
            window,
            peer_window,
            lambda: self.session.resume(),
            chunk_bytes=chunk_bytes,
        )
        self.unreceived = []
        """This side's sends, in the order in which they started."""
        self.receives, self.probes = [], []
        self.exchanges = Exchanges(self)
        self.has_quit = self.has_aborted = False
        self._numbers = numbers
        self._largest = 20 * chunk_bytes
        self._source_callbacks = []
        self._abandoned = []

    # The calls of an endpoint.

    def send(self, tag, nbytes, halting, is_revocable=False):
        if self.session.send_ending is not None:
            return
        send = Send(next(self._numbers), tag, min(nbytes, self._largest))
        header, parts, size = encode(send.obj, False)
        if halting and parts:
            parts = [HaltingSource(memoryview(parts[0]), self._source_callbacks)]
        self.unreceived.append(send)
        writer = self.session.writer
        send.outgoing = writer.send(encode_tag(tag), header, parts, size, None, is_revocable)
        if send.outgoing is None:
            send.end(RETURNED)

    def receive(self, tag, out_size=0):
        session = self.session
        out = np.zeros(out_size, np.uint8) if out_size and tag != ANY else None
        operation = new_receive(
            None if tag == ANY else encode_tag(tag), make_target(out, None), NEVER
        )
        session.inbox.post(operation)
        self.receives.append(Call(tag, operation, out))
        # The call goes on to look at its message, which may be after a turn of the loop.
        operation.woken = True

    def take_next(self, tag, out_size, patience, puts_back=False):
        """The start of a receive, which is cancelled at once if its message isn't the next."""
        session, key = self.session, None if tag == ANY else encode_tag(tag)
        if not (session.reader.between_messages() and session.inbox.is_first_in_line(key)):
            return
        out = np.zeros(out_size, np.uint8) if out_size and tag != ANY else None
        with self._reading():
            sink = None
            if session.reader.read_prefix():
                sink = session.reader.read_for(key, make_target(out, None), patience)
            if sink is not None and puts_back:
                self._put_back(sink)
            elif sink is not None:
                if out is not None and sink.target is None:
                    landed, sink = sink, sink.plan.new_sink(make_target(out, None))
                    assert Copy(landed.contents(), sink).run()
                found, obj = decode_tag(session.reader.tag), frames.build(sink, False)
                assert tag in (ANY, found) and (out is None or obj is out)
                for call in self.receives:
                    assert call.tag != found, "an earlier receive was passed over"
                    assert call.tag != ANY or call.operation.message is not None
                self._got(session.reader.tag, obj)
        self._let_go_of(out)

    def _put_back(self, sink):
        """As a receive does that is interrupted before it has committed."""
        reader = self.session.reader
        message = Incoming(reader.count, reader.tag, reader.label, 0, sink.plan.nbytes, None)
        message.set_whole(sink)
        self.session.inbox.restore(message)

    def probe(self, tag):
        self.probes.append(Call(tag, Probe(encode_tag(tag))))
        self.session.inbox.probe(self.probes[-1].operation)
        self.probes[-1].operation.woken = True

    def cancel_send(self, index):
        if send := _pick(self.waiting_sends(), index):
            writer, outgoing = self.session.writer, send.outgoing
            may_arrive = outgoing.done or writer.is_committed(outgoing)
            writer.cancel(outgoing)
            send.end(CANCELLED if may_arrive else FAILED)

    def cancel_receive(self, index):
        if call := _pick(self.receives, index):
            self._abandon(call)

    def cancel_probe(self, index):
        if call := _pick(self.probes, index):
            self._end_probe(call)

    def request(self, nbytes, is_stream):
        self.exchanges.request(min(nbytes, self._largest), is_stream)

    def yield_item(self, index, nbytes):
        self.exchanges.yield_item(index, min(nbytes, self._largest))

    def cancel_wait_for_item(self, index):
        self.exchanges.cancel_wait(index)

    def serve(self):
        self.exchanges.serve()

    def answer(self, index, nbytes):
        return self.exchanges.answer(index, min(nbytes, self._largest))

    def cancel_request(self, index):
        self.exchanges.cancel(index)

    def run_requests(self):
        return self.exchanges.run()

    def close(self):
        self.session.close()

    def abort(self):
        if not self.session.over:
            self.has_quit = self.has_aborted = True
            self._end(Ending(ConnectionLost, "aborted"))

    # What the driver, the loop and the network do. Each returns whether anything changed.

    def write(self, allowance=math.inf):
        self.wire.outward.allowance = allowance
        self.note_sends()
        changed = self.session.write()
        self.note_sends()
        return changed

    def deliver(self, count=math.inf):
        return self.wire.inward.deliver(count)

    def read(self):
        paired = [call for call in self.receives if call.operation.message is not None]
        has_read = True
        with self._reading():
            has_read = self.session.read()
        for call in paired:
            if call.operation.message is None:
                call.fairly_passed_by += paired
        return has_read

    def overdraw(self):
        blocked = self.session.outbox.overdraft_candidate()
        if blocked is not None:
            self.session.outbox.overdraw(blocked)
        return blocked is not None

    def ready_a_source(self):
        if not self._source_callbacks:
            return False
        self._source_callbacks.pop(0)()
        return True

    def run_a_caller(self, index=0):
        """Only callers that were woken run, so that a missing wake-up shows as a stall."""
        woken = [c for c in self.receives + self.probes if c.operation.woken or c.is_copying]
        call = _pick(woken, index)
        if call is not None:
            call.operation.woken = False
            (self._run_probe if call in self.probes else self._run_receive)(call)
        return call is not None

    def finish_closing(self):
        session = self.session
        if session.over:
            return False
        if not (session.has_said_everything() if session.closing else session.inbox.ended):
            return False
        self.has_quit = not session.inbox.ended
        self._end(session.receive_ending or session.closed_here())
        return True

    # The checks.

    def waiting_sends(self):
        return [send for send in self.unreceived if send.state == WAITING]

    def note_sends(self):
        first_of_tag = {}
        for send in self.waiting_sends():
            if not send.outgoing.done:
                first_of_tag.setdefault(send.tag, send)
                continue
            assert send.outgoing.woken
            error = send.outgoing.error
            assert error is None or isinstance(error, self._possible_endings())
            send.end(RETURNED if error is None else FAILED)
        for tag, send in first_of_tag.items():
            send.was_asked_for |= any(call.matches(tag) for call in self.peer.receives)

    def check_always(self):
        self.note_sends()
        held = [
            send.nbytes + LEAST_OVERHEAD
            for send in self.unreceived
            if send.state == RETURNED and not send.was_asked_for
        ]
        held += [] if self.peer.exchanges.has_served else self.exchanges.sizes_held(LEAST_OVERHEAD)
        assert sum(held) - max(held, default=0) <= self.peer.window, "memory isn't bounded"

    def check_at_rest(self, has_overdrawn):
        for call in self.receives + self.probes:
            assert not self.peer.session.over, "a caller wasn't told of the end"
            assert not self._owed(call), f"a caller waits for a message with tag {call.tag!r}"
        if self.waiting_sends():
            assert not self.peer.session.closing, "a send wasn't refused"
            unread = self.peer.session.inbox.window.buffered
            assert not has_overdrawn or unread > self.peer.window * 3 // 4, "a send waits in vain"
        assert self.session.over or not self.session.closing or self.session.is_sending()
        assert all((out == SCRIBBLE).all() for out in self._abandoned), "`out` was written late"

    def _owed(self, call, states=(WAITING, RETURNED)):
        return [s for s in self.peer.unreceived if call.matches(s.tag) and s.state in states]

    def _possible_endings(self):
        is_rough = self.has_aborted or self.peer.has_aborted
        return (EndpointClosed, ConnectionLost) if is_rough else EndpointClosed

    def _check_ending(self, call):
        assert self.session.inbox.ended
        assert isinstance(self.session.receive_ending.error(), self._possible_endings())
        # What is left must be with earlier receives that have yet to run.
        spoken_for = [other for other in self.receives if other.operation.message is not None]
        assert self.has_quit or len(self._owed(call, [RETURNED])) <= len(spoken_for), "lost"

    def _check_is_earliest(self, call, tag):
        for earlier in self.receives[: self.receives.index(call)]:
            assert earlier.tag != tag, "an earlier receive was passed over"
            is_served = earlier.operation.message is not None or call in earlier.fairly_passed_by
            assert earlier.tag != ANY or is_served

    def _got(self, key, obj):
        self.peer.note_sends()
        for send in [send for send in self.peer.unreceived if encode_tag(send.tag) == key]:
            self.peer.unreceived.remove(send)
            if send.equals(obj):
                assert send.state in (RETURNED, CANCELLED)
                return
            assert send.state in (CANCELLED, FAILED), f"{send.number} is lost, late or damaged"
        raise AssertionError("a message arrived twice, or was never sent")

    # The steps of the callers.

    def _run_receive(self, call):
        receive, inbox = call.operation, self.session.inbox
        if not call.is_copying and not inbox.is_ready(receive):
            return
        message = receive.message
        if message is None:
            self._check_ending(call)
        elif receive.refusal is not None:
            assert isinstance(receive.refusal, BufferMismatch)
            assert message.plan.nbytes != call.out.nbytes
        else:
            self._take(call, message)
            return
        self._abandon(call)

    def _take(self, call, message):
        receive, sink = call.operation, message.sink
        if call.is_copying:
            try:
                sink = message.plan.new_sink(receive.target)
            except BufferMismatch:
                self._abandon(call)
                return
            assert Copy(message.sink.contents(), sink).run()
            message.discard()
        else:
            tag = next(s.tag for s in self.peer.unreceived if encode_tag(s.tag) == message.tag)
            assert call.matches(tag)
            self._check_is_earliest(call, tag)
            if not message.is_for(receive.target):
                receive.committed = call.is_copying = True
                return
        self.session.inbox.take(receive)
        self.receives.remove(call)
        obj = frames.build(sink, False)
        sink.close()
        assert call.out is None or obj is call.out
        self._got(message.tag, obj)

    def _abandon(self, call):
        self.session.cancel_receive(call.operation)
        self.receives.remove(call)
        self._let_go_of(call.out)

    def _let_go_of(self, out):
        if out is not None:
            out[:] = SCRIBBLE
            self._abandoned.append(out)

    def _run_probe(self, call):
        info = call.operation.info
        if info is not None:
            assert info.tag == call.tag
            assert info.shape == ((info.nbytes,) if info.nbytes else None)
            self._end_probe(call)
        elif self.session.inbox.ended:
            self._check_ending(call)
            self._end_probe(call)

    def _end_probe(self, call):
        self.session.inbox.end_probe(call.operation)
        self.probes.remove(call)

    @contextlib.contextmanager
    def _reading(self):
        try:
            yield
        except StreamEnded:
            if not self.finish_closing():
                self._end(self.session.receive_ending or Ending(ConnectionLost, "lost"))

    def _end(self, ending):
        self.session.end(ending)
        self.wire.outward.ended = True


class Connection:
    def __init__(self, windows, capacity, chunk_bytes):
        there, back, numbers = Pipe(capacity), Pipe(capacity), itertools.count(1)
        first = Side(MemoryWire(there, back), *windows, numbers, chunk_bytes)
        second = Side(MemoryWire(back, there), *reversed(windows), numbers, chunk_bytes)
        first.peer, second.peer = second, first
        self.sides = [first, second]

    def check(self):
        for side in self.sides:
            side.check_always()

    def settle(self, overdraw):
        """Run until nothing changes, and check that nobody waits who shouldn't."""
        steps = [Side.write, Side.deliver, Side.read, Side.run_a_caller, Side.ready_a_source]
        steps += [Side.run_requests]
        steps += [Side.finish_closing, Side.overdraw] if overdraw else [Side.finish_closing]
        for _ in range(100_000):
            changes = [step(side) for side in self.sides for step in steps]
            self.check()
            if not any(changes):
                break
        else:
            raise AssertionError("the two sides never come to rest")
        for side in self.sides:
            side.check_at_rest(overdraw)

    def drain(self):
        """Receive everything that is left, which must bring every send that wasn't given up."""
        self.settle(overdraw=False)
        while any([side.exchanges.serve_the_rest() for side in self.sides]):  # noqa: C419
            self.settle(overdraw=False)
        for side in self.sides:
            side.exchanges.check_nothing_is_left()
            for _ in range(len(side.peer.unreceived)):
                side.receive(ANY)
        self.settle(overdraw=False)
        for side in self.sides:
            assert not side.waiting_sends()
            assert side.has_quit or all(s.state != RETURNED for s in side.peer.unreceived)
            assert side.session.inbox.window.buffered == 0


def _pick(items, index):
    return items[index % len(items)] if items else None
