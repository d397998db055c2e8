cimport cython

from msgxfer.transports.sockets cimport SocketStream

cdef Py_ssize_t _BATCH_BYTES

cdef class TlsStream(SocketStream):
    cdef readonly object peer_certificate, cipher
    cdef object _incoming, _outgoing, _tls, _ciphertext
    cdef Py_ssize_t _encrypted

    cpdef spin(self, bint reading, bint writing, double seconds)
    cdef bint _flush(self)
    cdef bint _feed(self)
    cpdef _receive(self, limit)
    cpdef _receive_into(self, view)
    cdef _decrypt(self, limit, view)

@cython.locals(pieces=list, room=Py_ssize_t)
cdef _batch(buffers)
