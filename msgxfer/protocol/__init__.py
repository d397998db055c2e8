"""Records, tag matching and flow control. It knows no codec, GPU, shared memory or asyncio."""
