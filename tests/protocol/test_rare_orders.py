"""Orders of events that the random search seldom finds, checked against the same model."""

import itertools
import math

import pytest

from tests.protocol.model import ANY, Connection


def connect(window):
    connection = Connection((window, window), math.inf, 2**20)
    return connection, *connection.sides


def carry(sender, receiver):
    while sender.write() | receiver.deliver() | receiver.read() | sender.ready_a_source():
        if sender.session.writer.current is not None and receiver.session.reader.current:
            return


@pytest.mark.parametrize("out_size", [0, 100, 8])
def test_a_receive_that_finds_only_part_of_the_next_message(out_size):
    for arrived, patience in itertools.product(range(150), [0.0, 1e-6]):
        connection, sender, receiver = connect(2**20)
        for _ in range(2):
            sender.send(7, 100, halting=False)
        receiver.deliver(arrived)
        receiver.take_next(7, out_size, patience)
        connection.drain()


def test_a_receive_whose_message_is_withdrawn_asks_for_a_blocked_one():
    connection, sender, receiver = connect(2500)
    sender.send("blocked", 12_000, halting=False)
    carry(sender, receiver)
    sender.send("withdrawn", 100, halting=True)
    carry(sender, receiver)
    receiver.receive(ANY)
    sender.cancel_send(1)
    connection.settle(overdraw=False)
    assert not receiver.receives and not sender.waiting_sends()


def test_a_message_withdrawn_within_its_header_leaves_recv_any_asking():
    connection = Connection((0, 0), math.inf, 20)
    sender, receiver = connection.sides
    sender.send("withdrawn", 100, halting=False)
    sender.send("blocked", 100, halting=False)
    receiver.receive(ANY)
    while receiver.session.reader.current is None:
        for side in connection.sides:
            side.write(), side.deliver(), side.read()
    assert receiver.session.reader.current.header_left
    sender.cancel_send(0)
    connection.settle(overdraw=False)
    assert not receiver.receives and not sender.waiting_sends()
