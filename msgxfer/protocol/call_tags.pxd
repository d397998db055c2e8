from msgxfer.system.intrinsics cimport has_at
from msgxfer.system.packing cimport with_little_endian

cdef int _MARK, _ITEM
cdef bytes _REQUEST, _LARGE_REQUEST, _ANSWER

cpdef bint is_call(bytes tag)
cpdef bint is_request(bytes tag)
cpdef bint is_large_request(bytes tag)
cpdef bint is_answer(bytes tag)
cpdef bint is_free(bytes tag, long long label)
cpdef bytes request_tag(bytes tag)
cpdef bytes answer_tag(long long number)
cpdef bytes as_large(bytes tag)
cpdef bytes as_small(bytes tag)
cpdef bytes labelled(bytes tag, long long label)
cpdef users_tag(bytes tag)
