"""Byte streams: sockets, TLS and the shared-memory rings."""
