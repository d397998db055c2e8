"""A kernel that drops the descriptors that don't fit and doesn't say so, as gVisor does."""

import pytest

from tests.support import commands

PROGRAM = """
import os, resource, socket, sys
from msgxfer.transports.shm.doorbell import peek_descriptors

class Silent(socket.socket):
    def recvmsg(self, *arguments):
        data, controls, _, address = super().recvmsg(*arguments)
        return data, controls, 0, address

sender, receiver = socket.socketpair()
receiver = Silent(fileno=receiver.detach())
socket.send_fds(sender, [b"x"], [0, 1, 2])
resource.setrlimit(resource.RLIMIT_NOFILE, (receiver.fileno() + 1 + int(sys.argv[1]),) * 2)
descriptors = peek_descriptors(receiver)
print(descriptors and len(descriptors.numbers))
"""


@pytest.mark.parametrize(("room", "taken"), [(0, None), (2, None), (4, 3)])
def test_it_takes_all_or_reports_a_shortage(room, taken):
    assert commands.output_of(commands.run("-c", PROGRAM, room)) == f"{taken}\n"
