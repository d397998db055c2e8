"""UCX leaves the process as it found it, and says what is wrong where it can't be had."""

import errno
import os
import ssl
import subprocess
import sys

import pytest

import msgxfer
from msgxfer.transports.ucx.library import settings_for
from tests.conformance.programs import echo
from tests.support.fixtures import only

PRELUDE = """
import asyncio, os, re, sys
import numpy as np
import msgxfer

async def open_pair():
    async with msgxfer.listen("ucx://127.0.0.1:0") as listener:
        return await asyncio.gather(msgxfer.connect(listener.address), listener.accept())

async def talk(client, server):
    sent = np.arange(2**20)
    assert ((await asyncio.gather(client.send(sent), server.recv()))[1] == sent).all()
    assert client.stats.bytes_by_channel["ucx"]

async def talk_and_close():
    pair = await open_pair()
    await talk(*pair)
    await asyncio.gather(*(ep.close() for ep in pair))
"""


def run(script, **settings):
    """Return what a new interpreter prints. It must end by itself, and quietly."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("UCX")}
    env |= {"UCX_NET_DEVICES": "lo"} | settings
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script],
        env=env,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


@pytest.mark.parametrize("settings", [{}, {"UCX_TLS": "tcp", "UCX_RNDV_THRESH": "inf"}])
def test_nothing_is_left_behind(settings):
    script = """
def state():
    signals = re.findall(r"Sig(?:Cgt|Ign|Blk):.*", open("/proc/self/status").read())
    return dict(os.environ), signals, os.listdir("/proc/self/fd"), os.listdir("/proc/self/task")

# glibc installs a signal handler of its own with a process's first thread.
import threading, time
before_any_thread = os.listdir("/proc/self/task")
threading.Thread(target=int).start()
while os.listdir("/proc/self/task") != before_any_thread:
    time.sleep(0.001)

before = state()
asyncio.run(talk_and_close())
assert state() == before, (state()[1:], before[1:])
"""
    assert run(script, **settings) == ""


def test_the_users_settings_are_respected():
    script = """
async def main():
    pair = await open_pair()
    await talk(*pair)
    print("SYSV" in open("/proc/self/maps").read())
    await asyncio.gather(*(ep.close() for ep in pair))

asyncio.run(main())
"""
    assert [run(script), run(script, UCX_TLS="tcp")] == ["True\n", "False\n"]


def test_a_loopback_connection_keeps_ucx_off_other_interfaces(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    assert settings_for(is_loopback=True)["NET_DEVICES"] == "lo"
    assert "NET_DEVICES" not in settings_for(is_loopback=False)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_SYSV_ERROR_HANDLING", "n")
    assert not {"NET_DEVICES", "MM_ERROR_HANDLING"} & settings_for(is_loopback=True).keys()


def test_ucxxs_own_defaults_for_gpus_hold_unless_they_are_set(monkeypatch):
    settings = settings_for(is_loopback=True)
    assert (settings["MAX_RNDV_RAILS"], settings["RNDV_FRAG_MEM_TYPE"]) == ("1", "cuda")
    monkeypatch.setenv("UCX_MAX_RNDV_RAILS", "2")
    assert "MAX_RNDV_RAILS" not in settings_for(is_loopback=True)


def test_settings_that_leave_ucx_no_path_are_named():
    script = """
async def main():
    async with msgxfer.listen("ucx://127.0.0.1:0") as listener:
        try:
            await msgxfer.connect(listener.address)
        except msgxfer.ConnectError as error:
            print("raised", error)

import logging
logging.disable()
asyncio.run(main())
"""
    assert "check UCX_TLS" in run(script, UCX_TLS="self").partition("raised")[2]


@pytest.mark.parametrize("first", ["ucxx", "msgxfer"])
def test_a_program_that_also_uses_ucxx(first):
    script = """
async def use_ucxx():
    import ucxx
    ep = await ucxx.create_endpoint_from_worker_address(ucxx.get_worker_address())
    sent, got = np.arange(2**17), np.empty(2**17, int)
    await asyncio.gather(ep.send(sent, 1, force_tag=True), ucxx.recv(got, 1))
    assert (got == sent).all()
    await ep.close()

async def main():
    if os.environ["FIRST"] == "ucxx":
        await use_ucxx()
    pair = await open_pair()
    await asyncio.gather(use_ucxx(), talk(*pair))
    await asyncio.gather(*(ep.close() for ep in pair))
    await use_ucxx()
    print("done")

asyncio.run(main())
"""
    assert "done" in run(script, FIRST=first, UCXPY_PROGRESS_MODE="polling")


def test_exit_and_a_forked_childs_exit_with_chunks_under_way():
    script = """
import gc, warnings

warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # From Python 3.12 on.
loop = asyncio.new_event_loop()
client, server = loop.run_until_complete(open_pair())

def begin_sending():
    task = loop.create_task(client.send(np.ones(2**22)))
    loop.run_until_complete(asyncio.sleep(0))
    assert not task.done()
    return task

sending = begin_sending()
if os.fork() == 0:
    sys.stderr = None  # asyncio complains of the task that is left.
    del client, server
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
assert loop.run_until_complete(server.recv()).all()
begin_sending().cancel()
loop.run_until_complete(asyncio.sleep(0))
print("done")
"""
    assert run(script) == "done\n"


def test_without_ucxx_each_end_says_what_to_install():
    script = """
sys.modules["ucxx"] = None

async def main():
    for call in (msgxfer.listen, msgxfer.connect):
        try:
            await call("ucx://127.0.0.1:1")
        except msgxfer.Error as error:
            assert "pip install 'msgxfer[ucx13]'" in str(error), error
            print(type(error).__name__)

asyncio.run(main())
"""
    assert run(script).split() == ["ListenError", "ConnectError"]


def test_a_ucxx_that_is_too_old_is_named_with_its_remedy():
    script = """
import ucxx
ucxx.__version__ = "0.45.01"

async def main():
    try:
        await msgxfer.connect("ucx://127.0.0.1:1")
    except msgxfer.ConnectError as error:
        print(error)

asyncio.run(main())
"""
    said = run(script)
    assert "0.52 or later, not 0.45.01" in said
    assert "msgxfer[ucx13]" in said


@pytest.mark.parametrize(("listening", "connecting"), [("", "ucx://"), ("ucx://", "")])
async def test_ucx_on_one_side_only(listening, connecting):
    async with msgxfer.listen(f"{listening}127.0.0.1:0", echo) as listener:
        with pytest.raises(msgxfer.ConnectError, match=r"both sides.*msgxfer\[ucx13\]") as caught:
            await msgxfer.connect(f"{connecting}127.0.0.1:{listener.port}")
    assert caught.value.errno == errno.EPROTONOSUPPORT


@only("ucx")
async def test_ssl_is_refused(link):
    with pytest.raises(msgxfer.ListenError, match="doesn't encrypt"):
        await link.listen(ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    listener = await link.listen()
    with pytest.raises(msgxfer.ConnectError, match="doesn't encrypt"):
        await link.connect(listener.address, ssl=ssl.create_default_context())
