"""A publisher, apart from how its calls wait.

`publish` works in the caller's thread, and reaches the subscribers on this host through memory
alone. A thread of the publisher's own takes connections, passes on new slots, and sends copies to
the other subscribers.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import sys
import warnings
from functools import partial
from time import monotonic
from typing import Any

from msgxfer.connection.address import AddressLike
from msgxfer.connection.background import Background
from msgxfer.connection.listener import listen
from msgxfer.endpoint import Endpoint
from msgxfer.errors import ConnectionLost, EndpointClosed, Error, ProtocolError, name_call
from msgxfer.frames import Encoding
from msgxfer.options import ListenArguments, parse_options
from msgxfer.payload import Part, PartQueue
from msgxfer.publishing.copying import copy_in
from msgxfer.publishing.memory import NO_SLOT, Page, Slot, Slots, handle_of, new_page
from msgxfer.publishing.messages import HELLO, SLOT, VALUE, WELCOME, checked, pieces_of
from msgxfer.publishing.waits import Waits
from msgxfer.system import forks
from msgxfer.system.signals import Guard

# A subscriber's own thread is always reading, so one that is silent for this long is stopped.
_CLOSE_TIMEOUT = 5.0
_MOST_UNANSWERED_SLOTS = 4


class _Member:
    """A subscriber, as its publisher sees it."""

    def __init__(self, endpoint: Endpoint, limit: int, page: Page | None) -> None:
        self.endpoint = endpoint
        self.limit = limit
        self.page = page
        self.shares = page is not None
        self.slots: set[int] = set()
        self.version = 0
        self.unanswered = 0
        self.progress_at = monotonic()
        self.changed = asyncio.Event()
        self.task = asyncio.current_task()

    async def send(self, *message: object) -> None:
        self.unanswered += 1
        await self.endpoint.send(message, move=self.shares)

    def has_room(self) -> bool:
        return self.unanswered < (_MOST_UNANSWERED_SLOTS if self.shares else 1)


class Hub:
    def __init__(self, address: AddressLike, options: ListenArguments) -> None:
        options = {"close_timeout": _CLOSE_TIMEOUT, **options}
        self._options = parse_options(options, is_listener=True)
        self._encoding = Encoding(self._options.allow_pickle)
        self._identity = os.urandom(16)
        self._lock = Guard()
        self._slots = Slots()
        self._calls = itertools.count()
        self._newest_call = 0
        self._members: set[_Member] = set()
        self._closing = asyncio.Event()
        self.is_closed = self.is_inherited = False
        forks.in_child(self, Hub._disown)
        bound: concurrent.futures.Future[str] = concurrent.futures.Future()
        self.thread = Background("msgxfer publisher", partial(self._run, address, options, bound))
        try:
            self.address = bound.result()
        except BaseException:
            self.thread.finish()
            raise

    async def publish(self, obj: object, waits: Waits) -> None:
        parts: list[Part] = []
        slot, call = None, next(self._calls)
        try:
            self._check_open()
            header, parts, nbytes = self._encoding.encode(obj)
            size = len(header) + nbytes
            await waits.turn_if_due()
            with self._lock:
                self._check_open()
                slot = self._slots.take(size, call)
            await copy_in([header, *parts], slot.memory[:size], waits)
            with self._lock:
                self._check_open()
                if call < self._newest_call:  # A later call had less to copy.
                    self._slots.version += 1
                    return
                self._newest_call = call
                self._slots.announce(slot, len(header), size)
                self._wake_members(slot)
                self._slots.trim()
        except Error as error:
            name_call(error, "publish")
            raise
        finally:
            # First, since a signal handler may raise in any call of Python code.
            if slot is not None:
                slot.users.discard(call)
            PartQueue(parts).close()

    def begin_close(self) -> None:
        """The thread ends once every subscriber has the last value, or has stalled."""
        self.is_closed = True
        self.thread.call_soon(self._closing.set)

    def abort(self) -> None:
        self.is_closed = True
        self.thread.finish()

    def _check_open(self) -> None:
        if self.is_inherited:
            raise RuntimeError("this publisher belongs to the parent process")
        if self.is_closed:
            raise EndpointClosed(f"the publisher on {self.address} is closed")

    def _wake_members(self, slot: Slot) -> None:
        for page in self._slots.pages:
            page.ring()
        if not all(each.shares and slot.number in each.slots for each in self._members):
            self.thread.call_soon(self._notify_members)

    def _disown(self) -> None:
        self.is_inherited = True

    # The publisher's own thread.

    async def _run(
        self, address: AddressLike, options: ListenArguments, bound: concurrent.futures.Future[str]
    ) -> None:
        try:
            listener = listen(address, self._serve, **options)
        except Exception as error:
            bound.set_exception(error)
            return
        try:
            async with listener:
                bound.set_result(listener.address)
                await self._closing.wait()
                listener.stop()
                with self._lock:
                    self._slots.trim(most_spares=0)
                self._notify_members()
                await self._see_members_off()
        finally:
            # Subscribers go on reading what they have mapped, so no slot's memory is removed.
            with self._lock:
                self._slots = Slots()

    async def _see_members_off(self) -> None:
        began = monotonic()
        while tasks := [each.task for each in self._members if each.task is not None]:
            last = max(began, *(each.progress_at for each in self._members))
            left = last + self._options.close_timeout - monotonic()
            if left <= 0:
                return
            await asyncio.wait(tasks, timeout=left)

    def _notify_members(self) -> None:
        for member in self._members:
            member.changed.set()

    async def _serve(self, endpoint: Endpoint) -> None:
        # Subscribers come and go as they like, and one that is killed is nothing to log.
        with contextlib.suppress(ConnectionLost, EndpointClosed):
            member = await self._admit(endpoint)
            answers = asyncio.create_task(self._read_answers(member))
            try:
                await self._keep_up_to_date(member, answers)
                await endpoint.close()
            finally:
                self._dismiss(member)
                answers.cancel()
                await asyncio.gather(answers, return_exceptions=True)
        endpoint.abort()

    async def _admit(self, endpoint: Endpoint) -> _Member:
        try:
            async with asyncio.timeout(self._options.connect_timeout):
                _, limit = checked(await endpoint.recv(), endpoint.peer_address, HELLO)
        except TimeoutError:
            raise ProtocolError(f"{endpoint.peer_address} is no Subscriber: it is silent") from None
        member = _Member(endpoint, limit, new_page() if endpoint.transport == "shm" else None)
        with self._lock:
            self._members.add(member)
            if member.page is not None:
                newest = self._slots.newest
                member.page.announce(NO_SLOT if newest is None else newest.number)
                self._slots.pages.add(member.page)
        return member

    def _dismiss(self, member: _Member) -> None:
        with self._lock:
            self._members.discard(member)
            if member.page is not None:
                self._slots.pages.discard(member.page)
            if not self.is_closed:
                if member.page is not None:
                    member.page.announce(NO_SLOT)
                self._slots.trim()

    async def _read_answers(self, member: _Member) -> None:
        try:
            async for answer in member.endpoint:
                member.unanswered -= 1
                member.shares &= answer is True
                member.changed.set()
        finally:
            member.changed.set()

    async def _keep_up_to_date(self, member: _Member, answers: asyncio.Task[None]) -> None:
        page = member.page
        handle = None if page is None else handle_of(page.segment)
        await member.send(WELCOME, self._identity, self._slots.version, handle)
        if page is not None:
            page.segment.stop_moving()
        while not answers.done():
            member.changed.clear()
            is_last = self._closing.is_set()
            if is_last or member.has_room():
                await self._send_newest(member)
            if is_last:
                return
            await member.changed.wait()
        answers.result()

    async def _send_newest(self, member: _Member) -> None:
        with self._lock:
            slot, numbers = self._slots.newest, list(self._slots.by_number)
            if slot is None:
                return
            slot.users.add(member)
        try:
            if slot.segment is None:
                member.shares = False
            elif member.shares and slot.number not in member.slots:
                member.slots = member.slots.intersection(numbers) | {slot.number}
                await member.send(SLOT, slot.number, numbers, handle_of(slot.segment))
            if not member.shares and slot.last_version != member.version:
                await self._send_copy(member, slot)
        finally:
            slot.users.discard(member)

    async def _send_copy(self, member: _Member, slot: Slot) -> None:
        value = slot.value
        assert value is not None
        member.version = value.version
        await member.send(VALUE, value.version, value.header_size, value.size)
        if value.size <= member.limit:
            for piece in pieces_of(value.data, member.limit):
                await member.endpoint.send(piece)
                member.progress_at = monotonic()


class PublisherFace:
    """What the asyncio publisher and the blocking one have in common."""

    def __init__(self, address: AddressLike, options: ListenArguments) -> None:
        self._hub = Hub(address, options)

    @property
    def address(self) -> str:
        """What `Subscriber` takes: the address as it was given, with the real port."""
        return self._hub.address

    def __repr__(self) -> str:
        return f"<Publisher {self.address}, {'closed' if self._hub.is_closed else 'open'}>"

    def __del__(self, is_exiting: Any = sys.is_finalizing) -> None:
        """At exit its thread stands still, wherever it was."""
        if is_exiting() or not hasattr(self, "_hub"):
            return
        if not (self._hub.is_closed or self._hub.is_inherited):
            what = repr(self)
            self._hub.begin_close()
            warnings.warn(f"unclosed {what}", ResourceWarning, stacklevel=1, source=self)
