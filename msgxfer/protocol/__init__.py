"""Records, tag matching and flow control, with no I/O of their own."""
