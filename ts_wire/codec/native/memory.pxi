# The twin of memory.exceeds_memory, which says how the estimate is made.

cdef uint64_t value_cost = memory.VALUE_COST, entry_cost = memory.ENTRY_COST
cdef uint64_t most_cost_per_byte = memory.MOST_COST_PER_BYTE
cdef uint64_t object_costs[FORMAT_COUNT]
object_costs[:] = [memory.OBJECT_COSTS.get(each, 0) for each in formats.Format]


cdef bint costs_too_much(const uint8_t* at, const uint8_t* end, Bounds bounds) noexcept:
    cdef uint64_t limit = bounds.max_memory
    cdef uint64_t size = end - at, cost = 0, pending = 1, announced = 0, length
    cdef Py_ssize_t header
    cdef FirstByte first
    if likely(size * most_cost_per_byte <= limit):
        return False
    while pending and at < end and cost <= limit:
        first = first_bytes[at[0]]
        header = 1 + first.width + (first.format == F_EXT)
        if header > end - at or first.format == F_INVALID:
            return False
        length = load_number(at + 1, first.width) if first.width else first.length
        at += header
        pending -= 1
        cost += object_costs[first.format]
        if first.format == F_MAP:
            cost += length * entry_cost
            length *= 2
        if length > <uint64_t>(end - at):
            return False
        if first.format == F_MAP or first.format == F_ARRAY:
            announced += length
            if announced > min(size, <uint64_t>bounds.max_values):
                return False
            pending += length
            cost += length * value_cost
        else:
            at += length
    return cost > limit


def exceeds_memory(data, Py_ssize_t start, limits):
    cdef Bounds bounds
    cdef Py_buffer view
    read_bounds(&bounds, limits)
    PyObject_GetBuffer(data, &view, PyBUF_C_CONTIGUOUS)
    cdef const uint8_t* first = <const uint8_t*>view.buf
    cdef bint result = 0 <= start <= view.len and costs_too_much(first + start, first + view.len, bounds)
    PyBuffer_Release(&view)
    return result
