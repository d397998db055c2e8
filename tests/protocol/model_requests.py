"""One side's requests, streams and answers, for the model in `model.py`."""

import itertools
from collections import defaultdict

import numpy as np

from msgxfer.protocol.call_tags import ITEM, RESULT, STREAM_BIT, answer_tag, is_answer, request_tag
from msgxfer.protocol.inbox import new_receive
from msgxfer.protocol.operation import NEVER
from tests.support import frames
from tests.support.data import pattern
from tests.support.frames import encode, make_target

KEY = request_tag(b"")


def _pattern(nbytes, seed):
    return pattern(nbytes, seed % STREAM_BIT)


class Request:
    def __init__(self, number, nbytes, outgoing):
        self.number, self.nbytes, self.outgoing = number, nbytes, outgoing
        self.receive = None
        self.items_taken = 0

    def has_left(self):
        return self.outgoing is None or self.outgoing.has_left


class Exchanges:
    def __init__(self, side):
        self.has_served = False
        self._side, self._session = side, side.session
        self._numbers = itertools.count(1)
        self._waiting = []
        self._sizes, self._answer_sizes, self._item_sizes = {}, {}, defaultdict(list)
        self._servers, self._running, self._answers, self._seen = [], [], {}, set()

    def request(self, nbytes, is_stream):
        if self._session.send_ending is None:
            number = next(self._numbers) | (STREAM_BIT if is_stream else 0)
            self._sizes[number] = nbytes
            self._session.requests.awaited.add(answer_tag(number))
            self._waiting.append(Request(number, nbytes, self._send(KEY, number, number, nbytes)))

    def cancel(self, index):
        if self._waiting:
            self._abandon(self._waiting[index % len(self._waiting)])

    def cancel_wait(self, index):
        """A stream goes on after that."""
        waiting = [each for each in self._waiting if each.number & STREAM_BIT and each.receive]
        if waiting:
            request = waiting[index % len(waiting)]
            self._session.cancel_receive(request.receive)
            request.receive = None

    def yield_item(self, index, nbytes):
        open_ = self._session.requests.open
        streams = [each for each in self._between_items() if each & STREAM_BIT and each in open_]
        if streams and self._session.send_ending is None:
            number = streams[index % len(streams)]
            sizes = self._item_sizes[number]
            outgoing = self._send(answer_tag(number), ITEM, number + len(sizes), nbytes)
            sizes.append(nbytes)
            if outgoing is not None:
                open_[number] = self._answers[number] = outgoing

    def serve(self):
        if not self._servers:
            self.has_served = True
            self._servers.append(self._post(KEY))

    def answer(self, index, nbytes):
        if not (numbers := self._between_items()):
            return False
        number, open_ = numbers[index % len(numbers)], self._session.requests.open
        self._running.remove(number)
        if number in open_ and self._session.send_ending is None:
            self._answer_sizes[number] = nbytes
            if (outgoing := self._send(answer_tag(number), RESULT, number, nbytes)) is not None:
                open_[number] = self._answers[number] = outgoing
                return True
        open_.pop(number, None)
        return True

    def run(self):
        """Run the calls that were woken, and return whether there were any."""
        steps = [self._run_server(each) for each in self._servers[:]]
        steps += [self._run_request(each) for each in self._waiting[:]]
        open_ = self._session.requests.open
        for number in [number for number, each in self._answers.items() if each.done]:
            if self._answers.pop(number).label != ITEM:
                open_.pop(number, None)
            elif number in open_:
                open_[number] = None
            steps.append(True)
        return any(steps)

    def serve_the_rest(self):
        if self.answer(0, 3000):
            return True
        wants_more = self._side.peer.exchanges._waiting and not self._session.inbox.ended
        is_needed = wants_more or self._session.inbox.first_of(KEY) is not None
        if is_needed and not self._servers:
            self.serve()
            return True
        return False

    def sizes_held(self, overhead):
        return [each.nbytes + overhead for each in self._waiting if each.has_left()]

    def check_nothing_is_left(self):
        session = self._session
        if session.send_ending is None and self._side.peer.session.send_ending is None:
            assert not self._waiting, "a request wasn't answered"
            assert not session.requests.awaited and not session.requests.open
            assert not any(is_answer(each.tag) for each in session.inbox.unclaimed())

    def _between_items(self):
        return [number for number in self._running if number not in self._answers]

    def _send(self, key, label, seed, nbytes):
        return self._session.writer.send(
            key, *encode(_pattern(nbytes, seed), False), None, False, label
        )

    def _post(self, key):
        receive = new_receive(key, make_target(None, None), NEVER)
        self._session.inbox.post(receive)
        receive.woken = True
        return receive

    def _is_due(self, receive):
        was_woken, receive.woken = receive.woken, False
        return was_woken and self._session.inbox.is_ready(receive)

    def _take(self, receive):
        self._session.inbox.take(receive)
        return frames.build(receive.message.sink, False)

    def _run_server(self, receive):
        if not self._is_due(receive):
            return False
        self._servers.remove(receive)
        if receive.message is None:
            self._session.cancel_receive(receive)
            return True
        number, open_ = receive.message.label, self._session.requests.open
        assert number not in self._seen, "a request arrived twice"
        self._seen.add(number)
        sent = _pattern(self._side.peer.exchanges._sizes[number], number)
        assert np.array_equal(self._take(receive), sent)
        if number in open_:
            open_[number] = None
        self._running.append(number)
        return True

    def _run_request(self, request):
        if request.receive is None:
            if request.outgoing is not None and not request.outgoing.done:
                return False
            if request.has_left():
                request.receive = self._post(answer_tag(request.number))
            else:
                assert self._session.send_ending is not None
                self._abandon(request)
        elif not self._is_due(request.receive):
            return False
        elif request.receive.message is None:
            self._abandon(request)
        elif request.receive.message.label == ITEM:
            nbytes = self._side.peer.exchanges._item_sizes[request.number][request.items_taken]
            sent = _pattern(nbytes, request.number + request.items_taken)
            assert np.array_equal(self._take(request.receive), sent)
            request.receive, request.items_taken = None, request.items_taken + 1
        else:
            made = self._side.peer.exchanges._item_sizes[request.number]
            assert request.items_taken == len(made), "a stream ended early"
            sent = _pattern(self._side.peer.exchanges._answer_sizes[request.number], request.number)
            assert np.array_equal(self._take(request.receive), sent)
            self._session.requests.awaited.remove(answer_tag(request.number))
            self._waiting.remove(request)
        return True

    def _abandon(self, request):
        self._waiting.remove(request)
        if request.receive is not None:
            self._session.cancel_receive(request.receive)
        if request.outgoing is not None:
            self._session.writer.cancel(request.outgoing)
        tag = answer_tag(request.number)
        self._session.requests.abandon(request.number, tag, request.has_left())
