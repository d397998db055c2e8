"""Importing this loads ucxx the way that msgxfer does, for the fork server to do it only once."""

import contextlib

import msgxfer
from msgxfer.transports.ucx import library as ucx_library

with contextlib.suppress(msgxfer.ConnectError):  # Its own tests then skip, or say why they fail.
    ucx_library.load()
