"""Stretches of a payload that go from GPU to GPU, through the sender's outbox.

The sender asks before each stretch, and the receiver says how much of it has a place on a GPU.
Whatever isn't taken follows on the wire, so nothing that goes wrong here is an error. Each side
waits for its own copy and then writes a record, so no stream waits for a peer that may be dead.
"""
