"""Nagle's algorithm is for bursts on short paths only."""

import socket

import pytest

from msgxfer.transports import tcp
from msgxfer.transports.bursts import Bursts


@pytest.fixture
def sock():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sock,
    ):
        tcp.tune(sock, "127.0.0.1", 30)
        yield sock


def test_the_kernel_tells_the_round_trip_from_the_start(sock):
    assert 0 < tcp.shortest_round_trip(sock) < 0.1


@pytest.mark.parametrize(("round_trip", "is_packed"), [(0.0002, True), (0.02, False)])
def test_a_burst_is_held_back_only_where_that_is_brief(sock, round_trip, is_packed):
    bursts = Bursts(sock, round_trip)
    for _ in range(40):
        bursts.wrote(100)
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) != is_packed
    bursts.end()
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize(("reads_before_reply", "is_acknowledged"), [(6, True), (2, False)])
def test_a_reply_within_a_burst_leaves_its_end_to_be_acknowledged(
    sock, reads_before_reply, is_acknowledged
):
    bursts = Bursts(sock, 0.0002)
    for _ in range(reads_before_reply):
        bursts.read()
    bursts.wrote(100)
    bursts.read()
    sock.setsockopt(socket.IPPROTO_TCP, tcp.TCP_QUICKACK, 0)
    bursts.starved()
    assert sock.getsockopt(socket.IPPROTO_TCP, tcp.TCP_QUICKACK) == is_acknowledged
