"""Moving bytes between GPU memory and the protocol.

CUDA's driver makes the copies, streams, events and pinned memory. Each array's own library
allocates, and packs strided views.

No stream of msgxfer's ever waits for a caller's work, or for another process. A copy is only issued
once its gate has opened, so a slow kernel holds up no other message's copies, and a cancelled call
waits only for copies that are running. Importing these modules imports nothing of CUDA's.
"""
