"""Moving bytes between GPU memory and the protocol, through CuPy.

    layout    where an array's bytes lie, and cutting them into blocks      no CUDA
    cuda      finding CuPy, and the device and stream that a call began on
    workers   the threads that do all waiting, so that the event loop does none
    gate      the point in a caller's streams that copies must come after
    pinned    the bounded pool of staging buffers
    copies    one chunk's copy, on msgxfer's own streams
    source    GPU arrays as a `payload.Source`
    sink      GPU arrays as a `payload.Sink`
    cupy      describing and allocating CuPy's and other libraries' arrays
    torch     the same for PyTorch

No stream of msgxfer's ever waits for a caller's work. A copy is only issued once its gate has
opened, so a slow kernel holds up no other message's copies, and a cancelled call has at most one
running copy to wait for. Importing these modules doesn't import CuPy.
"""
