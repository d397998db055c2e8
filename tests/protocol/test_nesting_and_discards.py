"""Random walks of the model, for what needs a tag or a moment of its own."""

import random

import pytest

from msgxfer.protocol.inbox import new_receive
from msgxfer.protocol.operation import NEVER
from msgxfer.tags import encode_tag
from tests.protocol.model import FAILED, Connection
from tests.support import frames
from tests.support.frames import make_target

CHUNK = 700


def shuffle_bytes(connection, dice):
    side = dice.choice(connection.sides)
    dice.choice([side.write, side.deliver])(dice.choice([1, 19, 45, 1000, 10**6]))
    if dice.random() < 0.7:
        side.read()


@pytest.mark.parametrize("window", [0, 2500, 2**26])
def test_a_small_message_waits_for_a_few_chunks_at_most(window):
    for seed in range(60):
        dice = random.Random(seed)
        connection = Connection((window, window), 2000, CHUNK)
        sender, receiver = connection.sides
        sender._largest = 1_200_000
        for tag in range(3):
            receiver.receive(tag)
            sender.send(tag, 1_200_000, halting=False)
        for _ in range(dice.randrange(300)):
            shuffle_bytes(connection, dice)
        before = sender.wire.written
        receiver.receive("ping")
        sender.send("ping", 100, False, is_revocable=seed % 2)
        while len(receiver.receives) > 3:
            for side in connection.sides:
                side.write(), side.deliver(), side.read(), side.read(), side.run_a_caller()
            assert sender.wire.written - before < 12 * CHUNK


def test_discards_take_their_turn():
    for seed in range(400):
        dice = random.Random(seed)
        connection = Connection((0, dice.choice([0, 5000, 2**26])), 9000, dice.choice([20, CHUNK]))
        sender, receiver = connection.sides
        inbox, line, taken = receiver.session.inbox, [], {}

        def take_what_is_ready(inbox=inbox, line=line, taken=taken):
            for receive in line:
                if receive and receive not in taken and receive.woken:
                    receive.woken = False
                    if inbox.is_ready(receive):
                        inbox.take(receive)
                        taken[receive] = frames.build(receive.message.sink, False)

        def post(inbox=inbox, line=line):
            line.append(new_receive(encode_tag(7), make_target(None, None), NEVER))
            inbox.post(line[-1])
            line[-1].woken = True

        for step in dice.choices(range(7), [6, 1, 3, 3, 2, 3, 60], k=300):
            if step == 0:
                sender.send(7, dice.choice([8, 3000]), False, is_revocable=True)
            elif step == 1:
                sender.cancel_send(dice.randrange(3))
            elif step == 2:
                inbox.discard(encode_tag(7))
                line.append(None)
            elif step == 3:
                post()
            elif step == 4 and (live := [each for each in line if each and each not in taken]):
                line.remove(doomed := dice.choice(live))
                receiver.session.cancel_receive(doomed)
            elif step == 5:
                take_what_is_ready()
            else:
                shuffle_bytes(connection, dice)
        sends = [each for each in sender.unreceived if each.state != FAILED]
        while len(line) < len(sends):
            post()
        steps = [step for s in connection.sides for step in (s.write, s.deliver, s.read)]
        while sum(step() for step in steps) or any(r.woken for r in line if r and r not in taken):
            take_what_is_ready()
        for send, receive in zip(sends, line, strict=False):
            assert receive is None or send.equals(taken[receive]), f"seed {seed}"
        assert inbox.window.buffered == 0
