"""The inner parts of `msgxfer.frames`."""
