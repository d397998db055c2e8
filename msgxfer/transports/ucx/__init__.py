"""A socket with a UCX channel beside it."""
