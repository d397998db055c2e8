"""Runs a session on a reactor: the calls, waiting, spinning, timers and closing."""
