"""Blocking listeners and their handlers."""

import threading

import pytest

import msgxfer
from msgxfer import sync
from tests.support.commands import refusing_address
from tests.support.fixtures import only
from tests.sync.support import echo, waiting


def test_connect_and_send_need_no_accept(links):
    listener = links.listen()
    for number in range(3):
        links.connect(listener.address).send(number)
    assert sorted(links.accept(listener).recv() for _ in range(3)) == [0, 1, 2]
    with pytest.raises(TimeoutError, match="accept"):
        listener.accept(timeout=0)


def test_each_connection_has_a_thread_and_is_closed_when_its_handler_returns(links):
    together = threading.Barrier(3, timeout=30)

    def handler(ep):
        together.wait()
        ep.send(threading.get_ident())

    listener = links.listen(handler)
    clients = [links.connect(listener.address) for _ in range(3)]
    assert len({ident for ep in clients for ident in ep}) == 3
    with pytest.raises(RuntimeError, match="has a handler"):
        listener.accept()


@only("shm")
def test_a_handler_that_raises_is_logged_and_aborts(links, caplog):
    listener = links.listen(lambda ep: ep.send(1 / ep.recv()))
    bad, good = links.connect(listener.address), links.connect(listener.address)
    bad.send(0)
    with pytest.raises(msgxfer.ConnectionLost):
        bad.recv()
    good.send(2)
    assert list(good) == [0.5]
    assert "ZeroDivisionError" in caplog.text


@only("shm")
def test_an_async_handler_is_refused(links, caplog):
    async def handler(ep):
        pass

    with pytest.raises(TypeError, match="plain function"):
        links.listen(handler)
    ep = links.connect(links.listen(lambda ep: handler(ep)).address)
    with pytest.raises(msgxfer.ConnectionLost):
        ep.recv()
    assert "plain function" in caplog.text


def test_stop_leaves_connections_alone_and_close_ends_them_quietly(links, threads, caplog):
    before = set(threading.enumerate())
    listener = links.listen(echo)
    ep = links.connect(listener.address)
    ep.send(1)
    assert ep.recv() == 1
    listener.stop()
    listener.serve_forever()
    with pytest.raises(msgxfer.ConnectError):
        links.connect(listener.address)
    ep.send(2)
    assert ep.recv() == 2
    listener.close()
    assert set(threading.enumerate()) <= before
    with pytest.raises(msgxfer.ConnectionLost):
        ep.recv()
    assert not caplog.records


@only("tcp")
def test_stopping_ends_a_loop_over_the_listener(links, threads):
    listener = links.listen()
    accepting = waiting(threads.submit(list, listener))
    listener.stop()
    assert accepting.result(20) == []


@only("shm")
def test_a_handler_can_close_its_listener(links):
    def handler(ep):
        listener.close()
        ep.send("closed")

    listener = links.listen(handler)
    assert list(links.connect(listener.address)) == ["closed"]
    listener.serve_forever(timeout=20)


def test_errors_are_those_of_the_asyncio_api():
    with refusing_address() as address:
        with pytest.raises(msgxfer.ConnectError, match="nobody is listening"):
            sync.connect(address)
        with pytest.raises(msgxfer.ListenError, match="in use"):
            sync.listen(address)
    with pytest.raises(msgxfer.AddressError):
        sync.connect("nowhere")
    with sync.listen("127.0.0.1:0", echo, token="right") as listener:
        with pytest.raises(msgxfer.AuthenticationError):
            sync.connect(listener.address, token="wrong")
        with sync.connect(listener.address, token="right") as ep:
            assert ep.transport == "shm"
