# C declarations. References are raw pointers here, so that Cython adds no counting of its own.

from cpython.buffer cimport (
    PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, PyObject, PyTypeObject
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t,
)
from libc.string cimport memcpy, memset

cdef extern from "Python.h":
    PyTypeObject PyBytes_Type, PyDict_Type, PyFloat_Type, PyList_Type, PyLong_Type, PyTuple_Type
    PyTypeObject PyBool_Type, PyByteArray_Type, PyFrozenSet_Type, PySet_Type, PyType_Type, PyUnicode_Type
    PyObject* Py_None
    PyObject* Py_True
    PyObject* Py_False
    PyTypeObject* type_of "Py_TYPE"(PyObject*)
    Py_ssize_t size_of "Py_SIZE"(PyObject*)
    void retain "Py_INCREF"(PyObject*)
    void release "Py_DECREF"(PyObject*)
    void release_if_set "Py_XDECREF"(PyObject*)
    PyObject* new_reference "Py_NewRef"(PyObject*)
    bint PyType_IsSubtype(PyTypeObject*, PyTypeObject*)
    int PyGC_Enable()
    void hide "PyObject_GC_UnTrack"(PyObject*)
    void show "PyObject_GC_Track"(PyObject*)
    bint PyObject_GC_IsTracked(PyObject*)
    bint PyType_IS_GC(PyTypeObject*)
    bint PyLong_Check(object)
    bint PyUnicode_Check(PyObject*)
    bint likely(bint)
    bint unlikely(bint)

    PyObject** items_of "PySequence_Fast_ITEMS"(PyObject*)
    PyObject* PyList_New(Py_ssize_t) except NULL
    object PyList_AsTuple(object)
    Py_ssize_t PySet_GET_SIZE(PyObject*)
    object PySet_New(PyObject*)
    object PyFrozenSet_New(PyObject*)
    Py_ssize_t PyDict_GET_SIZE(PyObject*)
    bint PyDict_Next(PyObject*, Py_ssize_t*, PyObject**, PyObject**)
    int PyDict_SetItem(PyObject*, PyObject*, PyObject*) except -1
    PyObject* PyLong_FromLongLong(long long) except NULL
    PyObject* PyLong_FromUnsignedLongLong(unsigned long long) except NULL
    long long PyLong_AsLongLongAndOverflow(PyObject*, int*) except? -1
    PyObject* PyFloat_FromDouble(double) except NULL
    double PyFloat_AS_DOUBLE(PyObject*)
    char* PyByteArray_AS_STRING(object)
    int PyByteArray_Resize(object, Py_ssize_t) except -1
    char* PyBytes_AS_STRING(PyObject*)
    PyObject* PyBytes_FromStringAndSize(const char*, Py_ssize_t) except NULL
    const char* PyUnicode_AsUTF8AndSize(PyObject*, Py_ssize_t*) except NULL
    PyObject* PyUnicode_DecodeUTF8(const char*, Py_ssize_t, const char*) except NULL

    ctypedef PyObject* (*PyCFunction)(PyObject*, PyObject*)
    ctypedef struct PyMethodDef:
        const char* ml_name
        PyCFunction ml_meth
        int ml_flags
        const char* ml_doc
    enum:
        METH_FASTCALL, METH_KEYWORDS
    object PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*)
    object PyObject_GenericGetAttr(object, object)
    int PyObject_GenericSetAttr(object, PyObject*, PyObject*) except -1
    object PyMemoryView_FromObject(object)
    object PyMethod_New(object, object)
    Py_ssize_t PyVectorcall_NARGS(size_t)

cdef extern from "primitives.h":
    uint64_t load_big_endian(const uint8_t*)
    void store_big_endian(uint8_t*, uint64_t)
    uint64_t bits_of_double(double)
    double double_of_bits(uint64_t)
    double float_of_bits(uint32_t)
    void copy_bytes(uint8_t*, const uint8_t*, Py_ssize_t)
    bint same_bytes(const uint8_t*, const uint8_t*, Py_ssize_t)
    uint64_t hash_bytes(const uint8_t*, Py_ssize_t)
    bint is_ascii(const uint8_t*, Py_ssize_t)
    void prefetch(const void*)

cdef extern from "internals.h":
    bint HAS_INTERNALS "USES_INTERNALS"
    const uint8_t* ascii_body(PyObject*)
    Py_ssize_t ascii_length(PyObject*)
    PyObject** list_items(PyObject*)
    PyObject* new_row(Py_ssize_t) except NULL
    void close_row(PyObject*, Py_ssize_t)
    Py_ssize_t small_set_items(PyObject*, PyObject**)
    enum:
        SMALL_SET
    void retain_none(Py_ssize_t)
    object narrowed_view(object, Py_ssize_t, Py_ssize_t)
    PyObject* new_dict(Py_ssize_t) except NULL
    Py_ssize_t slot_offset(object, object)
    unsigned int type_version(PyObject*)
    void set_constructor(PyObject*, void*)
    void make_fast_method_type(object, Py_ssize_t)

cdef extern from "objects.h":
    PyObject* new_ascii(const uint8_t*, Py_ssize_t) except NULL
    PyObject** slot_at(void*, Py_ssize_t)
    PyObject* allocate_instance(object) except NULL
    PyObject* allocate_hidden(object) except NULL
    bint may_be_in_cycle(PyObject*)
    bint is_contiguous_view(object)
    bint is_flat_view(object, Py_ssize_t)
    PyObject* call_type(PyObject*, object, object) except NULL
    bint pause_collector()
    bint get_plain_bytes(object, Py_buffer*)

cdef extern from "stack.h":
    uintptr_t stack_end()
    bint is_stack_low(uintptr_t)
    void keep_out_of_line(void*)

cdef extern from "naturals.h":
    enum:
        SLACK
    const uint8_t natural_sizes[256]
    void start_naturals()
    uint64_t natural_at(const uint8_t*)
    uint8_t* store_natural(uint8_t*, uint64_t)

cdef extern from "stores.h":
    enum:
        LONG_VALUE, PLAIN_ROOM
        TAKES_NIL, TAKES_BOOL, TAKES_INT, TAKES_FLOAT, TAKES_STR, TAKES_BYTES
        TAKES_EMPTY_LIST, TAKES_INT_LIST
    uint8_t* store_wide(uint8_t*, uint8_t, uint64_t)
    uint8_t* store_short_str(uint8_t*, const uint8_t*, Py_ssize_t)
    uint8_t* store_tiny_row(uint8_t*, PyObject*, PyObject**, bint)
    uint8_t* store_ascii(uint8_t*, PyObject*)
    uint8_t* store_plain(uint8_t*, int, PyObject*)

cdef extern from "int_table.h":
    int start_int_table() except -1
    PyObject* natural_object(uint64_t) except NULL
    int64_t natural_of(PyObject*)
    void prefetch_int(uint64_t)

cdef extern from "id_kernels.h":
    ctypedef struct IdKernels:
        const char* name
    IdKernels id_kernels
    IdKernels usable_kernels[3]
    int usable_kernel_count
    void start_id_kernels()
    Py_ssize_t load_ids(const uint8_t**, const uint8_t*, int32_t*, Py_ssize_t)
    Py_ssize_t store_ids(uint8_t**, const uint8_t*, Py_ssize_t)

cdef extern from "id_lists.h":
    enum:
        IDS_AT_ONCE, LOOK_AHEAD
    Py_ssize_t load_id_list(const uint8_t**, const uint8_t*, PyObject**, Py_ssize_t) except -1
    Py_ssize_t store_id_list(uint8_t**, PyObject**, Py_ssize_t)

start_naturals()
start_int_table()
USES_INTERNALS = HAS_INTERNALS


cdef inline object adopt(PyObject* owned):
    """Hand an owned pointer over to Cython's reference counting."""
    value = <object>owned
    release(owned)
    return value


cdef inline PyObject* owned(object value) noexcept:
    return new_reference(<PyObject*>value)


cdef inline PyObject* or_null(object value) noexcept:
    return NULL if value is None else <PyObject*>value


cdef void* allocate_zeroed(Py_ssize_t count, size_t size) except NULL:
    cdef void* block = PyMem_Calloc(count or 1, size)
    if block == NULL:
        raise MemoryError
    return block


cdef tuple call_arguments(PyObject** arguments, Py_ssize_t count, PyObject* names):
    """Return a vector call's positional and keyword arguments."""
    cdef Py_ssize_t index
    cdef tuple keywords = () if names == NULL else <tuple>names
    values = [<object>arguments[index] for index in range(count + len(keywords))]
    return tuple(values[:count]), dict(zip(keywords, values[count:]))
