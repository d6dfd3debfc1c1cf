# The short cut for session/jobs.py: one pass both checks a prompt and takes its own copy.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize

cdef enum:
    IDS_AHEAD = 24


def packed_ids(list ids not None):
    """Return the ids as C ints, or None unless each is a plain int from 0 to 2**30 - 1."""
    cdef Py_ssize_t index, count = len(ids)
    cdef long long value
    packed = PyBytes_FromStringAndSize(NULL, count * sizeof(int))
    cdef int* values = <int*>PyBytes_AS_STRING(packed)
    cdef PyObject** items = PySequence_Fast_ITEMS(<PyObject*>ids)
    for index in range(count):
        if index + IDS_AHEAD < count:
            prefetch(items[index + IDS_AHEAD])
        value = natural(items[index])
        if value < 0:
            return None
        values[index] = value
    return packed
