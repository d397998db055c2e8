"""Byte streams, and the channels that go beside them."""
