cimport cython

from msgxfer.gpu cimport dlpack, driver
from msgxfer.gpu.layout cimport DeviceArray
from msgxfer.gpu.workers cimport Outcome

cdef long long _gates_made, _latest_handed_over

cdef class Gate(Outcome):
    cdef long long _number
    cdef dict _events
    cdef object _thread
    cdef public object given_up

    @cython.locals(array=DeviceArray, last=DeviceArray)
    cdef _follow(self, list arrays)
    @cython.locals(event=driver.Event)
    cdef _advance(self)
    cdef _hand_over(self)
