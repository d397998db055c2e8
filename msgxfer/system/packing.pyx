# cython: language_level=3, auto_pickle=False
"""The compiled form of `packing.py`, which says what each name does.

msgpack's own packer and unpacker reach a hook only through a Python call and temporary objects.
Every tuple needs one, which alone makes a list of tuples slower than pickle.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.ref cimport Py_INCREF, PyObject
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from cpython.unicode cimport PyUnicode_AsEncodedString, PyUnicode_DecodeUTF8
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from msgpack import UnpackException

cdef extern from "Python.h":
    const bint PY_LITTLE_ENDIAN
    bint PyUnicode_IS_COMPACT_ASCII(object)
    Py_ssize_t PyUnicode_GET_LENGTH(object)
    void *PyUnicode_DATA(object)
    object PyUnicode_New(Py_ssize_t, Py_UCS4)
    void *Py_TYPE(object)
    bint PyType_IS_GC(void *)
    void PyObject_GC_UnTrack(void *)

TEXT_ERRORS = "surrogatepass"
MSGPACK_ERRORS = (ValueError, TypeError, RecursionError, UnpackException)

cdef enum:
    INDEX_BYTES = 3
    # As in msgpack's own unpacker.
    MAX_NESTING = 1024
    TIMESTAMP = -1
    TUPLE_CODE = 2
    KEPT_BYTES = 1 << 19
    KEY_SLOTS = 1024
    LONGEST_KEY = 48

TUPLE = TUPLE_CODE


class Full(Exception):
    pass


cdef inline bint copy_word(void *destination, const void *source, int width) noexcept:
    """With a constant width, each copy is one instruction."""
    if width == 8:
        memcpy(destination, source, 8)
    elif width == 4:
        memcpy(destination, source, 4)
    elif width == 2:
        memcpy(destination, source, 2)
    else:
        return False
    return True


@cython.final
cdef class Packer:
    def __cinit__(self, Py_ssize_t limit):
        self.data = self.small
        self.limit = limit
        self.capacity = min(limit, <Py_ssize_t>sizeof(self.small))

    def __dealloc__(self):
        if self.data != self.small:
            PyMem_Free(self.data)

    cpdef bint atom(self, value, Py_ssize_t too_long) except -1:
        return self.put_atom(value, too_long)

    cpdef bint atoms(self, container, Py_ssize_t too_long) except -1:
        # No Python code runs in here and other threads are kept out, so it can't change.
        cdef Py_ssize_t start = self.size, index = 0, count
        cdef PyObject *key
        cdef PyObject *item
        cdef bint fits = True
        with cython.critical_section(container):
            if type(container) is dict:
                self.map(len(<dict>container))
                while fits and PyDict_Next(container, &index, &key, &item):
                    fits = self.put_atom(<object>key, too_long)
                    fits = fits and self.put_atom(<object>item, too_long)
            elif type(container) is tuple or type(container) is list:
                count = PySequence_Fast_GET_SIZE(container)
                self.array(count + (type(container) is tuple))
                if type(container) is tuple:
                    self.put(0xC7, TUPLE_CODE, 2)
                while fits and index < count:
                    item = PySequence_Fast_GET_ITEM(container, index)
                    fits = self.put_atom(<object>item, too_long)
                    index += 1
            else:
                fits = False
        if not fits:
            self.size = start
        return fits

    cdef inline bint put_atom(self, value, Py_ssize_t too_long) except -1:
        cdef double number
        cdef uint64_t bits = 0
        if type(value) is str:
            if PyUnicode_GET_LENGTH(value) >= too_long:
                return False
            self.put_text(value)
        elif type(value) is int:
            return self.put_integer(value)
        elif type(value) is float:
            number = PyFloat_AS_DOUBLE(value)
            memcpy(&bits, &number, 8)
            self.put(0xCB, bits, 8)
        elif value is None:
            self.put(0xC0, 0, 0)
        elif type(value) is bool:
            self.put(0xC3 if value is True else 0xC2, 0, 0)
        elif type(value) is bytes and PyBytes_GET_SIZE(value) < too_long:
            self.binary(PyBytes_GET_SIZE(value))
            self.raw(value)
        else:
            return False
        return True

    cpdef literal(self, value):
        if isinstance(value, tuple):
            self.array(len(<tuple>value))
            for item in <tuple>value:
                self.literal(item)
        elif not self.put_atom(value, PY_SSIZE_T_MAX):
            raise TypeError(f"msgpack has no form for this {type(value).__name__}")

    cpdef array(self, Py_ssize_t count):
        if count < 16:
            self.put(0x90 | count, 0, 0)
        else:
            self.put_length(0xDC, count)

    cpdef map(self, Py_ssize_t count):
        if count < 16:
            self.put(0x80 | count, 0, 0)
        else:
            self.put_length(0xDE, count)

    cpdef binary(self, Py_ssize_t length):
        if length < 256:
            self.put(0xC4, length, 1)
        else:
            self.put_length(0xC5, length)

    cpdef marker(self, int code):
        self.put(0xC7, code, 2)

    cpdef reference(self, int code, Py_ssize_t index):
        if index < 1 << 8:
            self.put(0xD4, code << 8 | index, 2)
        elif index < 1 << 16:
            self.put(0xD5, code << 16 | index, 3)
        else:
            self.put(0xC7, <uint64_t>(INDEX_BYTES << 8 | code) << 24 | index, 5)

    cpdef little_endian(self, uint64_t value, int width):
        cdef unsigned char *place = self.claim(width)
        cdef int index
        if PY_LITTLE_ENDIAN and copy_word(place, &value, width):
            return
        for index in range(width):
            place[index] = value >> 8 * index

    cpdef raw(self, bytes data):
        cdef Py_ssize_t count = len(data)
        memcpy(self.claim(count), PyBytes_AS_STRING(data), count)

    cpdef extend(self, Packer other):
        cdef Py_ssize_t count = other.size
        cdef unsigned char *place = self.claim(count)
        memcpy(place, other.data, count)

    cpdef bytes packed(self):
        return PyBytes_FromStringAndSize(<char *>self.data, self.size)

    cpdef clear(self):
        self.size = 0
        if self.capacity > KEPT_BYTES:
            PyMem_Free(self.data)
            self.data = self.small
            self.capacity = sizeof(self.small)

    cdef unsigned char *room_for(self, Py_ssize_t count) except NULL:
        return self.claim(count)

    cdef inline unsigned char *claim(self, Py_ssize_t count) except NULL:
        if count > self.capacity - self.size:
            self.grow(count)
        self.size += count
        return self.data + self.size - count

    cdef int grow(self, Py_ssize_t count) except -1:
        if count > self.limit - self.size:
            raise Full
        cdef Py_ssize_t capacity = min(2 * (self.size + count), self.limit)
        cdef bint was_small = self.data == self.small
        cdef void *data = PyMem_Realloc(NULL if was_small else <void *>self.data, capacity)
        if data == NULL:
            raise MemoryError
        if was_small:
            memcpy(data, self.small, self.size)
        self.data = <unsigned char *>data
        self.capacity = capacity
        return 0

    cdef inline int put(self, unsigned char first, uint64_t rest, int width) except -1:
        cdef unsigned char *place = self.claim(1 + width)
        cdef int index
        place[0] = first
        for index in range(width):
            place[width - index] = rest >> 8 * index
        return 0

    cdef inline int put_length(self, unsigned char first16, uint64_t length) except -1:
        """The form with 32 bits always has the next first byte."""
        if length >> 32:
            raise Full
        return self.put(first16 + 1, length, 4) if length >> 16 else self.put(first16, length, 2)

    cdef inline bint put_integer(self, value) except -1:
        cdef int overflow = 0
        cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            if overflow < 0 or value.bit_length() > 64:
                return False
            self.put(0xCF, value, 8)
        elif -32 <= number < 128:
            self.put(<unsigned char>number, 0, 0)
        elif number > 0:
            if not number >> 8:
                self.put(0xCC, number, 1)
            elif not number >> 32:
                self.put_length(0xCD, number)
            else:
                self.put(0xCF, number, 8)
        elif number == <int8_t>number:
            self.put(0xD0, number, 1)
        elif number == <int16_t>number:
            self.put(0xD1, number, 2)
        elif number == <int32_t>number:
            self.put(0xD2, number, 4)
        else:
            self.put(0xD3, number, 8)
        return True

    cdef inline int put_text(self, text) except -1:
        cdef const void *source
        cdef Py_ssize_t length
        if PyUnicode_IS_COMPACT_ASCII(text):
            source, length = PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text)
        else:
            encoded = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass")
            source, length = PyBytes_AS_STRING(encoded), PyBytes_GET_SIZE(encoded)
        if length < 32:
            self.put(0xA0 | length, 0, 0)
        elif length < 256:
            self.put(0xD9, length, 1)
        else:
            self.put_length(0xDA, length)
        memcpy(self.claim(length), source, length)
        return 0


@cython.no_gc
cdef class Hooks:
    cpdef extension(self, int code, Py_ssize_t index):
        raise NotImplementedError

    cpdef marked(self, marker, tuple items):
        raise NotImplementedError


cpdef bytes with_little_endian(bytes data, uint64_t value):
    cdef Py_ssize_t size = len(data)
    cdef bytes joined = PyBytes_FromStringAndSize(NULL, size + 8)
    cdef unsigned char *place = <unsigned char *><char *>joined
    cdef int index
    memcpy(place, <char *>data, size)
    for index in range(8):
        place[size + index] = value >> 8 * index & 0xFF
    return joined


cpdef uint64_t little_endian_at(bytes data, Py_ssize_t start, int width) except? 0xDEAD:
    cdef Cursor cursor = cursor_in(data, start, start + width)
    cdef uint64_t value = 0
    cdef int index
    if PY_LITTLE_ENDIAN and copy_word(&value, cursor.at, width):
        return value
    for index in range(width):
        value |= <uint64_t>cursor.at[index] << 8 * index
    return value


cpdef Py_ssize_t end_of(bytes data, Py_ssize_t start) except -1:
    cdef Cursor cursor = cursor_in(data, start, len(data))
    skip(&cursor, 1, 0)
    return len(data) - (cursor.end - cursor.at)


cpdef unpack_literal(bytes data, Py_ssize_t start, Py_ssize_t stop):
    return unpack(data, start, stop, None)


cpdef unpack(bytes data, Py_ssize_t start, Py_ssize_t stop, Hooks hooks):
    cdef Cursor cursor = cursor_in(data, start, stop)
    return read_value(&cursor, hooks, 0, False)


# All of a peer's bytes are read through `take`, which keeps within the cursor.

cdef unsigned char[3] TUPLE_MARKER = [0xC7, 0, TUPLE_CODE]


cdef struct Cursor:
    const unsigned char *at
    const unsigned char *end


cdef enum Family:
    NIL, BOOLEAN, UNSIGNED, SIGNED, SINGLE, DOUBLE, TEXT, BINARY, EXTENSION, ARRAY, MAP


cdef struct Head:
    Family family
    # The value's bits, or else how many bytes or items it has.
    uint64_t number


cdef inline Cursor cursor_in(bytes data, Py_ssize_t start, Py_ssize_t stop) except *:
    if not 0 <= start <= stop <= len(data):
        raise ValueError("it is cut short")
    cdef const unsigned char *first = <const unsigned char *>PyBytes_AS_STRING(data)
    return Cursor(first + start, first + stop)


cdef inline const unsigned char *take(Cursor *cursor, uint64_t count) except NULL:
    if count > <uint64_t>(cursor.end - cursor.at):
        raise ValueError("it is cut short")
    cursor.at += count
    return cursor.at - count


cdef inline uint64_t take_number(Cursor *cursor, int width) except? 0xDEAD:
    cdef const unsigned char *source = take(cursor, width)
    cdef uint64_t number = 0
    cdef int index
    for index in range(width):
        number = number << 8 | source[index]
    return number


cdef inline int read_head(Cursor *cursor, Head *head) except -1:
    cdef unsigned char first = take(cursor, 1)[0]
    cdef int unused_bits
    if first < 0x80 or first >= 0xE0:
        head[0] = Head(SIGNED, <int8_t>first)
    elif first < 0xA0:
        head[0] = Head(MAP if first < 0x90 else ARRAY, first & 0x0F)
    elif first < 0xC0:
        head[0] = Head(TEXT, first & 0x1F)
    elif first == 0xCB:
        head[0] = Head(DOUBLE, take_number(cursor, 8))
    elif first == 0xC0:
        head[0] = Head(NIL, 0)
    elif first == 0xC1:
        raise ValueError("it has a byte that msgpack never uses")
    elif first < 0xC4:
        head[0] = Head(BOOLEAN, first & 1)
    elif first < 0xC7:
        head[0] = Head(BINARY, take_number(cursor, 1 << first - 0xC4))
    elif first < 0xCA:
        head[0] = Head(EXTENSION, take_number(cursor, 1 << first - 0xC7))
    elif first == 0xCA:
        head[0] = Head(SINGLE, take_number(cursor, 4))
    elif first < 0xD0:
        head[0] = Head(UNSIGNED, take_number(cursor, 1 << first - 0xCC))
    elif first < 0xD4:
        unused_bits = 64 - (8 << first - 0xD0)
        head[0] = Head(SIGNED, take_number(cursor, 1 << first - 0xD0) << unused_bits)
        head.number = <int64_t>head.number >> unused_bits
    elif first < 0xD9:
        head[0] = Head(EXTENSION, 1 << first - 0xD4)
    elif first < 0xDC:
        head[0] = Head(TEXT, take_number(cursor, 1 << first - 0xD9))
    else:
        head[0] = Head(ARRAY if first < 0xDE else MAP, take_number(cursor, 2 << (first & 1)))
    return 0


cdef inline int check_container(Cursor *cursor, uint64_t count, int depth) except -1:
    if depth >= MAX_NESTING:
        raise ValueError("it is nested too deep")
    if count > <uint64_t>(cursor.end - cursor.at):
        raise ValueError("it is cut short")
    return 0


cdef int skip(Cursor *cursor, uint64_t count, int depth) except -1:
    cdef Head head
    cdef uint64_t _index
    for _index in range(count):
        if cursor.at < cursor.end and SIZE_OF[cursor.at[0]]:
            take(cursor, SIZE_OF[cursor.at[0]])
            continue
        read_head(cursor, &head)
        if head.family >= ARRAY:
            check_container(cursor, head.number, depth)
            skip(cursor, head.number << (head.family == MAP), depth + 1)
        elif head.family >= TEXT:
            take(cursor, head.number + (head.family == EXTENSION))
    return 0


# The size of each value that its first byte settles, and otherwise 0.
cdef unsigned char[256] SIZE_OF = list([
    *[1] * 0x80, *[0] * 0x20, *range(1, 33),  # Small integers, containers, short strings.
    1, 0, 1, 1, 0, 0, 0, 0, 0, 0, 5, 9, 2, 3, 5, 9,
    2, 3, 5, 9, 3, 4, 6, 10, 18, 0, 0, 0, 0, 0, 0, 0,
    *[1] * 0x20,
])


cdef read_value(Cursor *cursor, Hooks hooks, int depth, bint is_key):
    cdef Head head
    cdef double double_value = 0
    cdef float single_value = 0
    cdef uint32_t single_bits
    cdef const char *source
    read_head(cursor, &head)
    if head.family == SIGNED:
        return <int64_t>head.number
    if head.family == TEXT:
        source = <const char *>take(cursor, head.number)
        if is_key and head.number <= LONGEST_KEY:
            return shared_key(source, head.number)
        if 1 < head.number <= LONGEST_KEY and is_ascii(source, head.number):
            text = PyUnicode_New(head.number, 127)
            memcpy(PyUnicode_DATA(text), source, head.number)
            return text
        return PyUnicode_DecodeUTF8(source, head.number, "surrogatepass")
    if head.family == DOUBLE:
        memcpy(&double_value, &head.number, 8)
        return double_value
    if head.family == UNSIGNED:
        return head.number
    if head.family == ARRAY:
        check_container(cursor, head.number, depth)
        return read_array(cursor, hooks, depth + 1, head.number)
    if head.family == NIL:
        return None
    if head.family == BOOLEAN:
        return head.number == 1
    if head.family == BINARY:
        return PyBytes_FromStringAndSize(<const char *>take(cursor, head.number), head.number)
    if head.family == SINGLE:
        single_bits = head.number
        memcpy(&single_value, &single_bits, 4)
        return single_value
    if hooks is None:
        raise ValueError("it has a map or an extension where none may be")
    if head.family == MAP:
        check_container(cursor, head.number, depth)
        return read_map(cursor, hooks, depth + 1, head.number)
    cdef int code = <int8_t>take(cursor, 1)[0]
    if head.number > INDEX_BYTES or code == TIMESTAMP:
        raise ValueError("it has a timestamp, or an extension that is too long")
    return hooks.extension(code, take_number(cursor, head.number))


cdef inline bint is_ascii(const char *source, Py_ssize_t length) noexcept:
    cdef unsigned char seen = 0
    cdef Py_ssize_t index
    for index in range(length):
        seen |= source[index]
    return seen < 128


cdef read_array(Cursor *cursor, Hooks hooks, int depth, Py_ssize_t count):
    cdef Py_ssize_t index
    if hooks is None:
        return read_tuple(cursor, hooks, depth, count)
    if not count:
        return []
    if cursor.end - cursor.at >= 3 and not memcmp(cursor.at, TUPLE_MARKER, 3):
        take(cursor, 3)
        return untracked_if_plain(read_tuple(cursor, hooks, depth, count - 1))
    item = read_value(cursor, hooks, depth, False)
    if type(item) is hooks.marker_type:
        return hooks.marked(item, read_tuple(cursor, hooks, depth, count - 1))
    items = PyList_New(count)
    for index in range(count):
        if index:
            item = read_value(cursor, hooks, depth, False)
        Py_INCREF(item)
        PyList_SET_ITEM(items, index, item)
    return items


cdef inline tuple read_tuple(Cursor *cursor, Hooks hooks, int depth, Py_ssize_t count):
    cdef tuple items = PyTuple_New(count)
    cdef Py_ssize_t index
    for index in range(count):
        item = read_value(cursor, hooks, depth, False)
        Py_INCREF(item)
        PyTuple_SET_ITEM(items, index, item)
    return items


cdef inline tuple untracked_if_plain(tuple items):
    """The collector does this too, but only after it has walked through every such tuple."""
    cdef Py_ssize_t index
    for index in range(len(items)):
        if PyType_IS_GC(Py_TYPE(<object>PySequence_Fast_GET_ITEM(items, index))):
            return items
    PyObject_GC_UnTrack(<void *>items)
    return items


cdef dict read_map(Cursor *cursor, Hooks hooks, int depth, Py_ssize_t count):
    cdef dict mapping = {}
    cdef Py_ssize_t _index
    for _index in range(count):
        key = read_value(cursor, hooks, depth, True)
        mapping[key] = read_value(cursor, hooks, depth, False)
    return mapping


# Recent ASCII keys. Dicts repeat theirs, so sharing them saves memory, and hashing them again.
cdef list recent_keys = [""] * KEY_SLOTS


cdef shared_key(const char *source, Py_ssize_t length):
    cdef uint32_t slot = 0
    cdef Py_ssize_t index
    for index in range(length):
        slot = slot * 31 + <unsigned char>source[index]
    slot %= KEY_SLOTS
    key = recent_keys[slot]
    if PyUnicode_GET_LENGTH(key) != length or memcmp(PyUnicode_DATA(key), source, length):
        key = PyUnicode_DecodeUTF8(source, length, "surrogatepass")
        if PyUnicode_IS_COMPACT_ASCII(key):
            recent_keys[slot] = key
    return key
