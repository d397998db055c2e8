cdef bint _is_in_use

cpdef end_message()
