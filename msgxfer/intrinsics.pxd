cpdef unsigned long get_ident() noexcept
cpdef double monotonic() noexcept
