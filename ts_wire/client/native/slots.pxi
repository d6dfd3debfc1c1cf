# Rows and streams are Python classes with slots. Their fields are read and written here by offset,
# since looking an attribute up costs more than all else that is done with it.

from dataclasses import fields

from ts_wire.client.session.pending import Stream
from ts_wire.messages.outputs import OutputRow

cdef extern from *:
    """
    #include "objects.h"

    static Py_ssize_t find_slot(PyTypeObject *cls, const char *name) {
        for (; cls != NULL; cls = cls->tp_base) {
            for (PyMemberDef *each = cls->tp_members; each != NULL && each->name != NULL; each++) {
                if (each->type == T_OBJECT_EX && !strcmp(each->name, name)) return each->offset;
            }
        }
        PyErr_Format(PyExc_ImportError, "no slot is named %s: rebuild ts_wire", name);
        return -1;
    }

    /* A deleted attribute reads as None, which no short cut takes for a list or a number. */
    static inline PyObject *peek(PyObject *owner, Py_ssize_t offset) {
        PyObject *value = *slot_at(owner, offset);
        return value == NULL ? Py_None : value;
    }

    static inline void put(PyObject **place, PyObject *value) {
        PyObject *old = *place;
        if (old == value) return;
        *place = Py_NewRef(value);
        Py_XDECREF(old);
    }

    static inline void store(PyObject *owner, Py_ssize_t offset, PyObject *value) {
        put(slot_at(owner, offset), value);
    }

    /* The length of an exact list, or -1 for anything else. */
    static inline Py_ssize_t list_size(PyObject *value) {
        return PyList_CheckExact(value) ? PyList_GET_SIZE(value) : -1;
    }

    /* The value of an exact int that is from 0 to 2**30 - 1, or something negative. */
    static inline long long natural(PyObject *value) {
        return PyLong_CheckExact(value) ? small_natural(value) : -1;
    }
    """
    Py_ssize_t find_slot(PyTypeObject* cls, const char* name) except -1
    PyObject* peek(object owner, Py_ssize_t offset) noexcept
    void store(object owner, Py_ssize_t offset, PyObject* value) noexcept
    void put(PyObject** place, PyObject* value) noexcept
    Py_ssize_t list_size(PyObject* value) noexcept
    long long natural(PyObject* value) noexcept

    object allocate_hidden(object cls)
    PyObject** slot_at(void* owner, Py_ssize_t offset) noexcept
    Py_ssize_t Py_REFCNT(PyObject* value) noexcept
    PyTypeObject* Py_TYPE(PyObject* value) noexcept
    PyObject** PySequence_Fast_ITEMS(PyObject* sequence)
    void PyObject_GC_UnTrack(void* container)
    void prefetch(const void* address)
    PyObject* Py_None
    PyObject* Py_True
    PyObject* Py_False


# A row's fields in order, which is also that of a batch's columns.
cdef enum:
    RID, IDS, REASON, PROMPT_COUNT, COUNT, CACHED_COUNT, LOGPROBS, LOGPROB_IDS, DETAIL
    VERIFIED, ACCEPTED, FIRST_RARE_LIST
    VERSION = 17
    FIELDS = 19

cdef struct StreamSlots:
    Py_ssize_t rid, timeout, deadline, is_done, waiter, received, is_counted, weight_version
    Py_ssize_t may_straddle, wants_rows, group, rows, gathered, cuts

cdef object row_class = OutputRow, stream_class = Stream
cdef Py_ssize_t row_at[FIELDS]
cdef StreamSlots stream_at


cdef inline PyObject* field_of(row, Py_ssize_t field) noexcept:
    return peek(row, row_at[field])


cdef inline void prefetch_object(PyObject* value, cls) noexcept:
    cdef Py_ssize_t offset
    for offset in range(0, (<PyTypeObject*>cls).tp_basicsize + 63, 64):
        prefetch(<char*>value + offset)


cdef find_slots():
    global stream_at
    names = [each.name for each in fields(OutputRow)]
    if len(names) != FIELDS or names[VERSION] != "weight_version":
        raise ImportError("OutputRow has other fields than when this was compiled")
    for index, name in enumerate(names):
        row_at[index] = find_slot(<PyTypeObject*>row_class, name.encode())
    cdef dict names_in_struct = stream_at
    stream_at = {
        name: find_slot(<PyTypeObject*>stream_class, name.encode()) for name in names_in_struct
    }


find_slots()
