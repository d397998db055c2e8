"""What arrives equals what was sent, or else there is an error."""

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import one_loop, only

RECORD = np.dtype([("id", "<i4"), ("at", [("x", ">f8"), ("y", "<f4", (2,))]), ("name", "S3")])


def grid(rows, columns):
    return np.arange(rows * columns, dtype=np.float64).reshape(rows, columns)


async def assert_echoed(link, messages):
    """Bounce each message off another process, and return what came back."""
    ep, _ = await link.peer(echo)
    replies = []
    for message in messages:
        await ep.send(message)
        replies.append(await ep.recv())
        assert_same(replies[-1], message)
    return replies


async def test_plain_values_and_containers(link):
    scalars = [None, True, False, 0, -1, 2**63 - 1, -(2**63), 1.0, 0.1, float("inf")]
    texts = ["", "naïve ☃ \0", "x" * 100_000, b"", b"\0\xff", pattern(2 * MiB).tobytes()]
    nested = {"frame": grid(30, 40), "t": 0.25, 7: [(1, [2, (b"3",)]), {"b": None, "a": ()}]}
    await assert_echoed(link, [*scalars, *texts, [], (), {}, scalars, tuple(texts), nested])


async def test_dtypes(link):
    names = "? i1 u2 i4 u8 f2 f4 f8 c8 c16 >f8 >i2 M8[ns] M8[D] m8[s] S5 U3".split()  # noqa: SIM905
    records = np.zeros(3, RECORD)
    records[1] = (7, (1.5, (2, 3)), b"abc")
    await assert_echoed(link, [np.arange(6).astype(name) for name in names] + [records])


async def test_an_object_array_travels_by_value_and_not_by_pointer(link):
    await assert_echoed(link, [np.array([1, "two", None, 4.5], dtype=object)])


@one_loop
async def test_shapes_each_leave_the_next_message_intact(link):
    shapes = [(3, 4, 5), (), (2, 0), (0,), (1,), (1, 1, 1), (5, 4, 3), (60,), (2500, 2500)]
    await assert_echoed(
        link, [np.arange(np.prod(shape), dtype="f8").reshape(shape) for shape in shapes]
    )


async def test_messages_that_differ_only_in_dtype_or_order_are_told_apart(link):
    square = grid(4, 4)
    messages = [square, square.T, square.view("i8"), square.view(">f8"), square.view("M8[s]")]
    await assert_echoed(link, [*messages, square.view("M8[ms]"), square.tobytes(), *messages])


async def test_fortran_order_is_kept(link):
    arrays = [np.asfortranarray(grid(3, 4)), np.asfortranarray(grid(700, 600))]
    for reply in await assert_echoed(link, arrays):
        assert reply.flags.f_contiguous and not reply.flags.c_contiguous


@one_loop
async def test_other_layouts_arrive_in_c_order(link):
    large = grid(1200, 1000)
    views = [np.arange(8)[::2], np.arange(8)[3:], np.arange(8)[::-1], grid(4, 5)[:, 2]]
    views += [large[:, ::2], large[::-1], large[100:-100, 1:], large.T[::2], large[:, 7]]
    views += [np.broadcast_to(np.arange(5), (3, 5)), grid(6, 20).reshape(6, 4, 5).swapaxes(0, 1)]
    for reply in await assert_echoed(link, views):
        assert reply.flags.c_contiguous


async def test_sizes_around_every_power_of_two(link):
    sizes = [2**power + offset for power in range(23) for offset in (-33, -1, 0, 1)]
    await assert_echoed(link, (pattern(size, seed=size) for size in sizes if size >= 0))


async def test_many_arrays_in_one_message(link):
    """There are more frames than one `sendmsg` takes."""
    many = [pattern(index % 7 * KiB + index % 5, seed=index) for index in range(3000)]
    await assert_echoed(link, [many, [pattern(MiB + 1), grid(500, 500)[::2], b"x", grid(0, 3)]])


async def test_nan_payloads_and_negative_zero_keep_their_bits(pair):
    sender, receiver = pair
    bits = np.array([0x7FF8_0000_0000_0123, 0x8000_0000_0000_0000], dtype=np.uint64)
    await sender.send(bits.view(np.float64))
    assert (await receiver.recv()).tobytes() == bits.tobytes()


async def test_what_would_arrive_changed_is_refused(pair):
    class Unregistered(np.ndarray):
        unit = "m"

    sender, receiver = pair
    subclass = np.arange(4).view(Unregistered)
    for message in [subclass, subclass[1:], [subclass], np.array([1, object()])]:
        with pytest.raises(msgxfer.SerializationError):
            await sender.send(message)
    await sender.send("next")
    assert await receiver.recv() == "next"


HUGE = 2**32 + 1
MARKS = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32]


async def send_huge(ep, parent):
    array = np.zeros(HUGE, np.uint8)  # pages that are only read cost no memory
    array[MARKS] = range(1, len(MARKS) + 1)
    await ep.send(array)
    await ep.send("next")


@only("shm", "tcp", "tls", "ucx")
@pytest.mark.timeout(300)
@one_loop
async def test_a_payload_beyond_32_bits(link):
    ep, _ = await link.peer(send_huge)
    assert (await ep.probe()).nbytes == HUGE
    array = await ep.recv()
    assert array.shape == (HUGE,)
    assert array[MARKS].tolist() == [1, 2, 3, 4, 5]
    assert np.count_nonzero(array) == len(MARKS)
    assert await ep.recv() == "next"
