"""Pythons built against an old C library, as conda-forge's and uv's are, lack some names."""

from tests.support.uncompiled import ROOT, run_python

PROGRAM = """
import fcntl, mmap, os, socket
for module, prefixes in {
    os: ("memfd_create", "MFD_", "eventfd", "EFD_", "pidfd_open", "splice", "getrandom"),
    fcntl: ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_", "F_SETPIPE_SZ", "F_GETPIPE_SZ", "F_OFD_"),
    mmap: ("MADV_", "MAP_POPULATE"),
    socket: ("TCP_USER_TIMEOUT", "TCP_CONGESTION", "TCP_QUICKACK", "MSG_CMSG_CLOEXEC"),
}.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)

import numpy as np, msgxfer
from msgxfer import sync

with sync.listen("127.0.0.1:0", lambda ep: ep.serve(len)) as listener:
    for scheme in ("", "tcp://"):
        with sync.connect(scheme + listener.address) as ep:
            print(ep.transport, ep.request(np.zeros(2**27, np.uint8)) == 2**27)
with sync.listen("127.0.0.1:0") as listener, sync.connect(listener.address) as ep:
    ep.send(msgxfer.shared_empty(1000, "u1"), move=True)
    print(ep.stats.bytes_by_channel["moved"])
first, second = sync.Pipe()
first.send("piped")
print(second.recv())
"""


def test_everything_works_without_them():
    result = run_python(ROOT, "-c", PROGRAM)
    assert result.stderr == ""
    assert result.stdout.split() == ["shm", "True", "tcp", "True", "1000", "piped"]
