# cython: language_level=3
"""What is left of the codec without msgpack: no parsing, no formatting, no checks and no limits.

For decoding, a message's objects are made from a tape of 32-bit words, and freed. Ids come from a
shared table as in the codec, and so does each string that occurs twice in a pool. For encoding,
each object is looked at once, and bytes of the right size are copied from a buffer. Both are called
from a Python loop, once for each message.
"""

from array import array
from collections import Counter
from dataclasses import fields, is_dataclass

from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint8_t, uint32_t, uint64_t

cdef extern from "objects.h":
    object allocate_instance(object cls)
    object new_ascii(const uint8_t* text, Py_ssize_t size)
    object new_dict(Py_ssize_t size)
    object PyList_New(Py_ssize_t size)
    PyObject** list_items(PyObject* items)
    Py_ssize_t Py_SIZE(PyObject* value)
    PyTypeObject* Py_TYPE(PyObject* value)
    bint pause_collector()
    int PyGC_Enable()
    void prefetch(const void* address)

cdef extern from "int_table.h":
    int start_int_table() except -1
    object natural_object(uint64_t value)
    void prefetch_int(uint64_t value)

# A word's low three bits say what to make, and the rest is a value, a size or an index.
cdef enum:
    SHARED, NATURAL, FLOAT, TEXT, IDS, LIST, DICT, INSTANCE

cdef enum:
    AHEAD = 64  # how many words ahead the shared ints are prefetched

cdef uint8_t[1 << 17] buffer
cdef list shared = []
start_int_table()


def tapes_of(messages, payloads):
    uses, indexes = Counter(), {}

    def share(value):
        if (key := (type(value), value)) not in indexes:
            indexes[key] = len(shared)
            shared.append(value)
        return indexes[key]

    def words(value):
        if type(value) is list and len(value) > 1 and all([type(each) is int for each in value]):
            return [len(value) << 3 | IDS, *value]
        if type(value) is list:
            head, parts = len(value) << 3 | LIST, value
        elif type(value) is dict:
            head, parts = len(value) << 3 | DICT, [part for entry in value.items() for part in entry]
        elif is_dataclass(value):
            head = share(type(value)) << 3 | INSTANCE
            parts = [getattr(value, each.name) for each in fields(value)]
        elif type(value) is str:
            uses[value] += 1
            return [share(value) << 3 | SHARED if value in repeated else len(value) << 3 | TEXT]
        elif type(value) is int and value >= 0:
            return [min(value, (1 << 29) - 1) << 3 | NATURAL]
        else:
            return [FLOAT if type(value) is float else share(value) << 3 | SHARED]
        return [head, *[word for part in parts for word in words(part)]]

    repeated = ()
    for message in messages:
        words(message)
    repeated = {text for text, count in uses.items() if count > 1}
    return [
        Tape(message, array("I", words(message) + [0] * AHEAD).tobytes(), len(payload))
        for message, payload in zip(messages, payloads)
    ]


cdef class Tape:
    cdef object message
    cdef bytes words
    cdef Py_ssize_t payload_size

    def __init__(self, message, words, size_t payload_size):
        if payload_size >= sizeof(buffer):
            raise ValueError("the payload is larger than the buffer")
        self.message, self.words, self.payload_size = message, words, payload_size

    def visit(self):
        buffer[0] = visit(<PyObject*>self.message)
        return buffer[: self.payload_size]

    def make(self):
        cdef const uint32_t* at = <uint32_t*><char*>self.words
        cdef bint was_on = pause_collector()  # as the codec does
        made = make(&at)
        if was_on:
            PyGC_Enable()
        return made


cdef inline Py_ssize_t slots_in(PyTypeObject* cls) noexcept:
    return (cls.tp_basicsize - sizeof(PyObject)) // sizeof(PyObject*)


cdef inline void give(PyObject** place, value) noexcept:
    Py_INCREF(value)
    place[0] = <PyObject*>value


cdef object make(const uint32_t** at):
    cdef uint32_t kind = at[0][0] & 7, number = at[0][0] >> 3, index
    at[0] += 1
    if kind == SHARED:
        return <object>list_items(<PyObject*>shared)[number]
    if kind == NATURAL:
        prefetch_int(at[0][AHEAD - 1] >> 3)
        return natural_object(number)
    if kind == FLOAT:
        return <double>number
    if kind == TEXT:
        return new_ascii(buffer + 1, number)
    if kind == DICT:
        made = new_dict(number)
        for index in range(number):
            key = make(at)
            (<dict>made)[key] = make(at)
    elif kind == INSTANCE:
        made = allocate_instance(shared[number])
        for index in range(slots_in(Py_TYPE(<PyObject*>made))):
            give(<PyObject**>(<PyObject*>made + 1) + index, make(at))
    elif kind == LIST:
        made = PyList_New(number)
        for index in range(number):
            give(list_items(<PyObject*>made) + index, make(at))
    else:
        made = PyList_New(number)
        for index in range(number):
            prefetch_int(at[0][index + AHEAD])
            give(list_items(<PyObject*>made) + index, natural_object(at[0][index]))
        at[0] += number
    return made


cdef inline size_t visit(PyObject* value) noexcept:
    cdef PyTypeObject* cls = Py_TYPE(value)
    if cls == <PyTypeObject*>list:
        return visit_all(list_items(value), Py_SIZE(value))
    if cls == <PyTypeObject*>dict:
        return visit_dict(value)
    if cls.tp_flags & 1 << 9:  # a class made by Python code
        return visit_all(<PyObject**>(value + 1), slots_in(cls))
    return <size_t>cls


cdef size_t visit_all(PyObject** items, Py_ssize_t count) noexcept:
    cdef size_t total = 0
    cdef Py_ssize_t index
    if count and Py_TYPE(items[0]) == <PyTypeObject*>int:
        # The address of a shared int says its value.
        for index in range(count):
            total += <size_t>items[index]
        return total
    for index in range(count):
        prefetch(items[min(index + 24, count - 1)])
        total += visit(items[index])
    return total


cdef size_t visit_dict(PyObject* entries) noexcept:
    cdef size_t total = 0
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* value
    while PyDict_Next(<object>entries, &position, &key, &value):
        total += visit(key) + visit(value)
    return total
