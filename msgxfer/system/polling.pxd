cpdef bint is_ready(int descriptor, short events) noexcept
