"""Runs the project's programs as a user does, each in a process of its own."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import sys

import msgxfer

PATIENCE = 90


def environment(**extra):
    return {**os.environ, "UCX_NET_DEVICES": "lo", **extra}


def run(*arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(**env), capture_output=True, text=True, timeout=PATIENCE
    )


def output_of(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def complaint_of(done):
    assert done.returncode in (1, 2)
    assert "Traceback" not in done.stderr
    return done.stderr


@contextlib.contextmanager
def server(*arguments, **env):
    """Start a program that prints "Listening on ADDRESS". Yield the process and the address."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(**env), text=True, **pipes) as process:
        try:
            greeting = re.match(r"Listening on ([^\s;]+)", process.stdout.readline())
            assert greeting, process.stderr.read()
            yield process, greeting[1]
        finally:
            process.kill()


@contextlib.contextmanager
def refusing_address():
    """A port that is held, so that nobody else can listen on it, but not listened on."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def starting_with(folder, code):
    """The environment in which every Python process first runs `code`."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def without_modules(folder, *names):
    """The environment in which importing `names` fails, as if they weren't installed."""
    return starting_with(folder, f"import sys; sys.modules.update(dict.fromkeys({names!r}))")


async def run_against(handler, *arguments):
    """Run a program, with the address of a listener that uses `handler` as its last argument."""
    async with msgxfer.listen("127.0.0.1:0", handler) as listener:
        return await asyncio.to_thread(run, *arguments, listener.address)
