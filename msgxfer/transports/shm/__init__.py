"""Shared memory: the rings and their doorbell, moved segments, and loans through pipes."""
