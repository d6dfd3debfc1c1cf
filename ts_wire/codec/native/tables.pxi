# The twins of tables.split_columns and tables.join_rows, which take over at anything unusual.
# Rows are read and written by their slots' offsets. The collector is held meanwhile, so no Python
# code runs that could change a column or see a row half filled.

cdef object required = tables.REQUIRED

cdef enum:
    MOST_COLUMNS = 32
    ROWS_AHEAD = 16  # how far ahead memory is prefetched


cdef class RowSlots:
    """One tables.RowPlan. `count` is 0 unless every field is a plain slot."""
    cdef object cls
    cdef tuple names, fillers
    cdef Py_ssize_t count
    cdef Py_ssize_t offsets[MOST_COLUMNS]


cdef RowSlots row_slots(row_plan):
    cdef RowSlots slots = row_plan.native
    if likely(slots is not None):
        return slots
    slots = RowSlots.__new__(RowSlots)
    slots.cls, slots.names, slots.fillers = row_plan.cls, row_plan.names, row_plan.fillers
    offsets = [slot_offset(getattr(slots.cls, name, None), slots.cls) for name in slots.names]
    if len(offsets) <= MOST_COLUMNS and min(offsets) >= 0:
        for offset in offsets:
            slots.offsets[slots.count] = offset
            slots.count += 1
    row_plan.native = slots
    return slots


cdef inline bint is_plain_sequence(PyObject* value) noexcept:
    return type_of(value) == &PyList_Type or type_of(value) == &PyTuple_Type


cdef inline PyObject* filling(PyObject* filler) except NULL:
    return PyList_New(0) if unlikely(filler == <PyObject*>&PyList_Type) else new_reference(filler)


def split_columns(row_plan, columns):
    cdef RowSlots slots = row_slots(row_plan)
    cdef PyObject** sources[MOST_COLUMNS]
    cdef Py_ssize_t count = find_sources(slots, <PyObject*>columns, sources)
    if count < 0:
        return tables.split_columns(row_plan, columns)
    cdef bint is_held = pause_collector()
    try:
        return make_rows(slots, sources, count)
    finally:
        if is_held:
            PyGC_Enable()


cdef Py_ssize_t find_sources(RowSlots slots, PyObject* columns, PyObject*** sources) noexcept:
    """Note each column's items, or NULL for one not in use. Return the number of rows, or -1."""
    cdef Py_ssize_t count = 0, index
    cdef PyObject* column
    if not slots.count or not is_plain_sequence(columns) or size_of(columns) != slots.count:
        return -1
    for index in range(slots.count):
        column = items_of(columns)[index]
        if not is_plain_sequence(column):
            return -1
        if index == 0:
            count = size_of(column)
        if size_of(column) == count:
            sources[index] = items_of(column)
        elif size_of(column) == 0 and slots.fillers[index] is not required:
            sources[index] = NULL
        else:
            return -1
    return count


cdef list make_rows(RowSlots slots, PyObject*** sources, Py_ssize_t count):
    cdef list rows = <list>adopt(PyList_New(count))
    cdef PyObject** made = items_of(<PyObject*>rows)
    cdef PyObject** source
    cdef PyObject* filler
    cdef Py_ssize_t column, index, offset
    for index in range(count):
        made[index] = allocate_instance(slots.cls)
    for column in range(slots.count):
        source, offset = sources[column], slots.offsets[column]
        if source != NULL:
            for index in range(count):
                slot_at(made[index], offset)[0] = new_reference(source[index])
            continue
        filler = items_of(<PyObject*>slots.fillers)[column]
        if filler == <PyObject*>&PyList_Type:
            for index in range(count):
                slot_at(made[index], offset)[0] = PyList_New(0)
            continue
        for index in range(count):
            slot_at(made[index], offset)[0] = filler
        for index in range(count):  # a loop of its own, which compiles to one addition
            retain(filler)
    return rows


def join_rows(row_plan, rows):
    cdef RowSlots slots = row_slots(row_plan)
    cdef bint is_held = pause_collector()
    try:
        columns = make_columns(slots, <PyObject*>rows)
    finally:
        if is_held:
            PyGC_Enable()
    return tables.join_rows(row_plan, rows) if columns is None else columns


cdef dict make_columns(RowSlots slots, PyObject* sequence):
    """Return the columns by name, or None unless each row is of the class and has every field."""
    if not slots.count or not is_plain_sequence(sequence):
        return None
    cdef PyObject** rows = items_of(sequence)
    cdef Py_ssize_t count = size_of(sequence), column, index, offset
    cdef PyObject** items
    cdef PyObject* filler
    cdef PyObject* value
    cdef Py_ssize_t row_size = (<PyTypeObject*>slots.cls).tp_basicsize
    cdef dict columns = {}
    for index in range(count):
        if likely(index + ROWS_AHEAD < count):
            for offset in range(0, row_size + 63, 64):
                prefetch(<char*>rows[index + ROWS_AHEAD] + offset)
        if unlikely(<PyObject*>type_of(rows[index]) != <PyObject*>slots.cls):
            return None
    for column in range(slots.count):
        offset, filler = slots.offsets[column], items_of(<PyObject*>slots.fillers)[column]
        if filler == <PyObject*>required:
            filler = Py_None
        elif holds_only_none(rows, count, offset):
            columns[slots.names[column]] = []
            continue
        values = columns[slots.names[column]] = adopt(PyList_New(count))
        items = list_items(<PyObject*>values)
        for index in range(count):
            if likely(index + ROWS_AHEAD < count):
                prefetch(slot_at(rows[index + ROWS_AHEAD], offset)[0])
            value = slot_at(rows[index], offset)[0]
            if unlikely(value == NULL):
                return None
            items[index] = filling(filler) if unlikely(value == Py_None) else new_reference(value)
    return columns


cdef inline bint holds_only_none(PyObject** rows, Py_ssize_t count, Py_ssize_t offset) noexcept:
    cdef Py_ssize_t index
    for index in range(count):
        if slot_at(rows[index], offset)[0] != Py_None:
            return False
    return True
