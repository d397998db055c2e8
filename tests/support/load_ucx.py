"""Importing this loads ucxx the way that msgxfer does, for the fork server to do it only once."""

from msgxfer.transports.ucx import library as ucx_library

ucx_library.load()
