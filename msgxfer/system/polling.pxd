cpdef bint is_ready(int descriptor, short events) noexcept
cpdef bytes read_some(int descriptor, Py_ssize_t limit)
