"""What msgxfer needs from the kernel and the interpreter. It knows nothing of messages."""
