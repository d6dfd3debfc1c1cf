# Finds the stream of each row in a batch.
#
# A dict wants a str as its key, and to make and hash one for each token is slow. So the streams' own
# ids are remembered in a table, by a quick hash of their bytes. Between steps all of this leaves the
# processor's caches, so each pass over the batch asks for what the next pass will read.

from cpython.dict cimport PyDict_GetItemWithError

cdef extern from "objects.h":
    const uint8_t* ascii_body(PyObject* text) noexcept
    Py_ssize_t ascii_length(PyObject* text) noexcept
    uint64_t hash_bytes(const uint8_t* text, Py_ssize_t size) noexcept
    const uint8_t* ascii_bytes(PyObject* text) noexcept
    bint same_bytes(const uint8_t* a, const uint8_t* b, Py_ssize_t size) noexcept

cdef enum:
    # With this many places for each stream, about one id in eight shares its place.
    PLACES_FOR_EACH_STREAM = 8
    ROWS_AT_ONCE = 64
    LONGEST_REMEMBERED_ID = 128


@cython.final
cdef class Finder:
    cdef dict running
    cdef list rids  # each is None, or an exact str of ASCII

    def __init__(self, dict running not None):
        self.running, self.rids = running, [None]

    cdef list streams_of(self, Scanned batch):
        """Return a stream or None for each row. It is None for an unusual one."""
        cdef Py_ssize_t index, first, count, size = PLACES_FOR_EACH_STREAM * len(self.running)
        cdef PyObject** places[ROWS_AT_ONCE]
        cdef list streams = [None] * batch.count
        if size > len(self.rids):
            self.rids = [None] * (size + size // 2)
        for first in range(0, batch.count, ROWS_AT_ONCE):
            count = min(batch.count - first, ROWS_AT_ONCE)
            for index in range(count):
                is_unusual = batch.is_unusual(first + index)
                places[index] = NULL if is_unusual else self.place_of(batch.rid(first + index))
                prefetch(places[index])
            for index in range(count):
                if places[index] != NULL:
                    prefetch(places[index][0])
                    prefetch(<char*>places[index][0] + 64)
            for index in range(count):
                if places[index] != NULL:
                    streams[first + index] = self.find(batch.rid(first + index), places[index])
        return streams

    cdef inline PyObject** place_of(self, Text rid) noexcept:
        cdef uint64_t index = (hash_bytes(rid.start, rid.size) >> 32) * len(self.rids) >> 32
        return PySequence_Fast_ITEMS(<PyObject*>self.rids) + index

    cdef inline object find(self, Text rid, PyObject** place):
        cdef bint is_known = (
            place[0] != Py_None
            and ascii_length(place[0]) == rid.size
            and same_bytes(ascii_body(place[0]), rid.start, rid.size)
        )
        key = <object>place[0] if is_known else new_ascii(rid.start, rid.size)
        cdef PyObject* found = PyDict_GetItemWithError(self.running, key)
        if found == NULL or type(<object>found) is not stream_class:
            return None
        prefetch_object(found, stream_class)
        stream = <object>found
        if not is_known and rid.size <= LONGEST_REMEMBERED_ID:
            own = <object>peek(stream, stream_at.rid)
            if type(own) is str and ascii_bytes(<PyObject*>own) != NULL:
                put(place, <PyObject*>own)
        return stream
