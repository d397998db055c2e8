"""Queues in shared memory for any number of processes, and the pipes that are made of two."""
