"""Ctrl-C can come at any call while a receive is being posted."""

import contextlib
import itertools
import math

import numpy as np
import pytest

from msgxfer.protocol.inbox import new_receive
from msgxfer.protocol.operation import NEVER
from msgxfer.tags import encode_tag
from tests.faults.test_interrupts import Interrupt, interrupt_at_call
from tests.protocol.model import Connection
from tests.support.frames import make_target

SIZE = 3000


@pytest.mark.parametrize("has_a_repair_to_do", [False, True])
def test_nothing_is_lost_and_the_tag_goes_on(has_a_repair_to_do):
    for number in itertools.count():
        connection = Connection((2**20, 2**20), math.inf, 700)
        sender, receiver = connection.sides
        if has_a_repair_to_do:
            sender.send(7, 8, halting=False)
            receiver.receive(7)
            receiver.receive(7)
        sender.send(7, SIZE, halting=False)
        for _ in range(3):
            sender.write(), receiver.deliver(), receiver.read()
        if has_a_repair_to_do:
            receiver.cancel_receive(0)
        # Giving a strided `out` a message that is half there takes uncompiled code.
        receive = new_receive(
            encode_tag(7), make_target(np.empty((SIZE, 2), np.uint8)[:, 0], None), NEVER
        )
        with interrupt_at_call(number, "msgxfer") as raised, contextlib.suppress(Interrupt):
            receiver.session.inbox.post(receive)
        receiver.session.cancel_receive(receive)
        receiver.receive(7)
        connection.settle(overdraw=False)
        assert not sender.unreceived, raised
        if not raised:
            break
    assert number, "nothing was interrupted"
