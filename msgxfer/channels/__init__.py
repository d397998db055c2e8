"""Optional paths for large payloads, beside the stream that carries the records."""
