cpdef inherited_by(kind, bint serves_subclasses)
