"""This release talks to each earlier one, which is built from git's history."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import msgxfer
from tests.compatibility import conversations
from tests.support.commands import PATIENCE, environment
from tests.support.fixtures import only
from tests.support.processes import Line

RELEASES = ["3106cb5"]
"""The commit of each release."""

ROOT = Path(__file__).parents[2]

both_roles = pytest.mark.parametrize("old_role", ["listener", "client"])


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """The folder in which the release is built."""
    commit, git = request.param, ["git", "--git-dir", ROOT / ".git"]
    if not shutil.which("git"):
        pytest.skip("git is needed to fetch an earlier release")
    if subprocess.run([*git, "cat-file", "-e", f"{commit}^{{commit}}"]).returncode:
        pytest.skip(f"there is no commit {commit} here, as in a shallow clone or an sdist")
    folder = tmp_path_factory.mktemp(commit)
    # Without its tests, which would hide these from its process.
    archive = subprocess.check_output([*git, "archive", commit, "--", ".", ":!tests"])
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    env = environment(MSGXFER_NO_COMPILE="1", MSGXFER_REQUIRE_COMPILE="1", CFLAGS="-O0")
    subprocess.run(build, cwd=folder, env=env, check=True)
    return folder


@contextlib.asynccontextmanager
async def running(release, program, *args):
    """Run `await program(line, *args)` on the release, and yield the other end of the line."""
    ours, theirs = multiprocessing.Pipe()
    code = f"import {conversations.__name__} as side; side.main()"
    command = [sys.executable, "-c", code, str(theirs.fileno())]
    env = environment(PYTHONPATH=os.pathsep.join([str(release), str(ROOT)]))
    with theirs:
        process = subprocess.Popen(command, cwd=release, env=env, pass_fds=[theirs.fileno()])
    with ours, process:
        try:
            async with asyncio.timeout(PATIENCE):
                line = Line(ours)
                await line.hear()
                line.tell((program, args))
                yield line
                assert await asyncio.to_thread(process.wait) == 0, "see the captured stderr"
        finally:
            process.kill()


async def talk(release, link, old_role, conversation, **options):
    options["max_buffered"] = conversations.MAX_BUFFERED
    listener = await link.listen(**options) if old_role == "client" else None
    args = conversation, link.transport, listener and listener.address, options
    async with running(release, conversations.meet, *args) as line:
        ep = await (
            link.accept(listener) if listener else link.connect(await line.hear(), **options)
        )
        assert ep.transport == link.transport.name
        await conversations.converse(conversation, ep, line, leads=not listener)


@both_roles
@pytest.mark.parametrize("token", [None, "sésame"], ids=["open", "token"])
async def test_messages_offers_cancellations_and_the_close(release, link, old_role, token):
    await talk(release, link, old_role, conversations.everyday, token=token)


@both_roles
@only("shm")
async def test_arrays_move(release, link, old_role):
    await talk(release, link, old_role, conversations.moved)


@both_roles
@only("shm")
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core doesn't use pipes")
async def test_large_frames_are_lent(release, link, old_role, caplog):
    caplog.set_level(logging.DEBUG, logger="msgxfer")
    await talk(release, link, old_role, conversations.lent)
    for pattern in (r"took the (\d+) bytes that it was lent", r"borrowing from .* (\d+) bytes"):
        sizes = map(int, re.findall(pattern, caplog.text))
        # The upper bound leaves out the withdrawn loan, which is larger.
        assert any(0.9 < size / conversations.LENT_BYTES < 1 for size in sizes), caplog.text


@both_roles
@only("shm")
async def test_an_idle_ring_gives_its_pages_back_and_goes_on(release, link, old_role):
    await talk(release, link, old_role, conversations.rested)


async def test_serialized_messages_open_in_the_other_release(release):
    async with running(release, conversations.swap_serialized) as line:
        await conversations.swap_serialized(line)


@only("tcp")
async def test_a_request_to_an_earlier_release_fails_at_once_and_harms_nothing(release, link):
    args = (
        conversations.everyday,
        link.transport,
        None,
        {"max_buffered": conversations.MAX_BUFFERED},
    )
    async with running(release, conversations.meet, *args) as line:
        ep = await link.connect(await line.hear(), **args[-1])
        with pytest.raises(msgxfer.RemoteError, match="earlier msgxfer"):
            await ep.request(1)
        await conversations.converse(conversations.everyday, ep, line, leads=True)
