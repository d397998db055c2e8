"""Two hosts on one machine: network namespaces that are joined to each other and nothing else.

They live in a user namespace of their own, so they need no root, and have no name: they go
when their last process does. Also containers, which share only a folder.
"""

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import Child, Line

_DEVICE = "cable"
# From a range that is set aside for documentation, and from the locally administered MACs.
_ADDRESSES = {"192.0.2.1": "02:00:00:00:00:01", "192.0.2.2": "02:00:00:00:00:02"}


@dataclass(frozen=True)
class Host:
    """One namespace. It can be handed to another process."""

    ip: str
    pid: int
    """Of the process that holds the namespace open."""

    def command(self, *arguments):
        """The command line that runs `arguments` on this host."""
        return [*_entering(self.pid), "--net", *map(str, arguments)]

    def child(self, program, *args):
        """A `Child` that runs `program(parent, *args)` on this host. The caller disposes of it."""
        return Child(_enter_and_run, self, program, args)

    def vanish(self):
        """Drop every packet from now on without a word, as a host that loses power does."""
        self.configure(f"address flush dev {_DEVICE}")

    def unplug(self):
        """Take the link down, which the other host's network card notices."""
        self.configure(f"link set {_DEVICE} down")

    def configure(self, *lines):
        """Run lines of `ip` on this host."""
        command = self.command("ip", "-batch", "-")
        subprocess.run(command, input="\n".join(lines), check=True, capture_output=True, text=True)


@contextlib.contextmanager
def two_hosts():
    """Yield two `Host`s that reach each other, or skip the test where they can't be made."""
    with contextlib.ExitStack() as stack:
        try:
            first = _hold_namespace(stack, ["unshare", "--user", "--map-root-user", "--net"])
            second = _hold_namespace(stack, [*_entering(first), "unshare", "--net"])
            hosts = tuple(map(Host, _ADDRESSES, (first, second)))
            _join(*hosts)
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", None) or error
            pytest.skip(f"network namespaces can't be made here (with unshare and ip): {why}")
        yield hosts


def container(folder, mount_point):
    """The start of a command line for new user, network, mount, IPC and PID namespaces."""
    spaces = ["--user", "--map-root-user", "--net", "--mount", "--ipc", "--pid", "--mount-proc"]
    script = 'mount --bind "$0" "$1" && shift && exec "$@"'
    return ["unshare", *spaces, "--kill-child", "sh", "-c", script, folder, mount_point]


@contextlib.contextmanager
def launched(launcher, program, *args):
    """Yield a `Line` to a new interpreter behind `launcher`, which runs as a `Child` does.

    Skips the test if the launcher doesn't work here.
    """
    try:
        subprocess.run([*launcher, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        why = getattr(error, "stderr", None) or error
        pytest.skip(f"these namespaces can't be made here (with unshare and mount): {why}")
    ours, theirs = multiprocessing.Pipe()
    code = f"from tests.support.processes import run_told; run_told({theirs.fileno()})"
    with theirs:
        command, root = [*launcher, sys.executable, "-c", code], Path(__file__).parents[2]
        process = subprocess.Popen(command, cwd=root, pass_fds=[theirs.fileno()])
    with ours, process:
        try:
            ours.send((program, args))
            yield Line(ours)
        finally:
            process.kill()


def _entering(pid):
    return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials"]


def _hold_namespace(stack, launcher):
    # `cat` ends when its input closes, so it can't outlive this process.
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    holder = subprocess.Popen([*launcher, "sh", "-c", "echo; exec cat"], text=True, **pipes)
    stack.enter_context(holder)
    stack.callback(holder.kill)
    if not holder.stdout.readline():
        raise OSError(holder.stderr.read().strip())
    return holder.pid


def _join(first, second):
    first.configure(f"link add {_DEVICE} type veth peer name {_DEVICE} netns {second.pid}")
    for host, other in [(first, second), (second, first)]:
        host.configure(
            "link set lo up",
            f"link set {_DEVICE} address {_ADDRESSES[host.ip]} up",
            f"address add {host.ip}/24 dev {_DEVICE}",
            # Otherwise a failed ARP request would give a vanished host away.
            f"neighbour add {other.ip} lladdr {_ADDRESSES[other.ip]} dev {_DEVICE} nud permanent",
        )


async def _enter_and_run(parent, host, program, args):
    setns = ctypes.CDLL(None, use_errno=True).setns
    with open(f"/proc/{host.pid}/ns/user") as user, open(f"/proc/{host.pid}/ns/net") as network:
        for namespace in (user, network):
            if setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return await program(parent, *args)
