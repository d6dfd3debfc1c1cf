# The short cut for session/jobs.py: one pass both checks a prompt and takes its own copy.

from cpython cimport array

import array

cdef enum:
    IDS_AHEAD = 24

cdef array.array NO_IDS = array.array("i")


def packed_ids(ids):
    """Return the ids as an array, or None unless they are a list of plain ints from 0 to 2**30 - 1."""
    cdef Py_ssize_t index, count = list_size(<PyObject*>ids)
    cdef long long value, all_bits = 0
    if count < 0:
        return None
    cdef array.array packed = array.clone(NO_IDS, count, False)
    # Making an object can start a collection, and with it any Python code.
    if list_size(<PyObject*>ids) != count:
        return None
    cdef PyObject** items = PySequence_Fast_ITEMS(<PyObject*>ids)
    cdef int* values = packed.data.as_ints
    for index in range(min(count, IDS_AHEAD)):
        prefetch(items[index])
    for index in range(count):
        prefetch(items[min(index + IDS_AHEAD, count - 1)])
        value = natural(items[index])
        values[index], all_bits = <int>value, all_bits | value
    return None if all_bits < 0 else packed
