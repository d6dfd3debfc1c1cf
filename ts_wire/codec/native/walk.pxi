# Where a walk is, and how a fault found there becomes an error. The texts are in faults.py.

cdef enum:
    MAX_DEPTH = 256
    # A step's index, where it is not a position in an array.
    NO_STEP = -1
    FIELD_STEP = -2
    KEY_STEP = -3

if DEEPEST != MAX_DEPTH:
    raise ImportError("the native core was built for another version of ts_wire")

cdef struct Step:
    Py_ssize_t index
    PyObject* label

cdef struct Bounds:
    int max_depth
    Py_ssize_t max_values
    Py_ssize_t max_bytes
    Py_ssize_t max_memory

cdef struct Walk:
    int depth
    Py_ssize_t values
    Bounds bounds
    bint as_msgspec, only_checks  # these two say which kind of error a fault becomes
    uintptr_t stack_end
    PyObject* limits
    PyObject* root
    PyObject* source  # what is being decoded, or NULL when encoding
    Step steps[MAX_DEPTH]


cdef int read_bounds(Bounds* bounds, limits) except -1:
    bounds.max_depth = min(limits.max_depth, MAX_DEPTH)
    bounds.max_values = min(limits.max_values, sys.maxsize)
    bounds.max_bytes = min(limits.max_bytes, sys.maxsize)
    bounds.max_memory = min(limits.max_memory, sys.maxsize)
    return 0


cdef object default_limits = DEFAULT_LIMITS
cdef object limits_type = Limits
# A program passes the same limits again and again, and they are frozen.
cdef object last_limits = default_limits
cdef Bounds last_bounds
read_bounds(&last_bounds, last_limits)


cdef inline int start_walk(Walk* walk, Compiled root, PyObject* limits, PyObject* source) except -1:
    global last_limits, last_bounds
    walk.depth = walk.values = walk.as_msgspec = walk.only_checks = 0
    walk.root, walk.limits, walk.source = <PyObject*>root.name, limits, source
    walk.stack_end = stack_end()
    if likely(limits == <PyObject*>last_limits):
        walk.bounds = last_bounds
        return 0
    read_bounds(&walk.bounds, <object>limits)
    if <PyObject*>type_of(limits) == <PyObject*>limits_type:
        last_bounds, last_limits = walk.bounds, <object>limits
    return 0


cdef inline bint may_not_descend(Walk* walk) noexcept:
    return (
        walk.values > walk.bounds.max_values
        or walk.depth >= walk.bounds.max_depth
        or is_stack_low(walk.stack_end)
    )


cdef inline bint has_room_for(Walk* walk, Py_ssize_t count) noexcept:
    """Whether a short cut may take one more container, of `count` scalars."""
    return walk.depth < walk.bounds.max_depth and walk.values + count <= walk.bounds.max_values


cdef int refuse_descent(Walk* walk, Py_ssize_t offset) except -1:
    limits = <object>walk.limits
    if walk.values > walk.bounds.max_values:
        fault = faults.too_many_values(limits)
    elif walk.depth < walk.bounds.max_depth:
        fault = faults.out_of_thread_stack()
    elif walk.source == NULL:
        fault = faults.too_deep_to_encode(limits)
    else:
        fault = faults.too_deep(limits)
    return fail(walk, fault, offset)


cdef inline Step* descend(Walk* walk) noexcept:
    cdef Step* step = &walk.steps[walk.depth]
    step.index = NO_STEP
    walk.depth += 1
    return step


cdef int fail(Walk* walk, fault, Py_ssize_t offset) except -1:
    """Raise the error for `fault` here, while the path's borrowed keys are still alive."""
    cdef list path = [<object>walk.root]
    cdef Step step
    for step in walk.steps[: walk.depth]:
        if step.index >= 0:
            path.append(step.index)
        elif step.index == FIELD_STEP:
            path.append(<object>step.label)
        elif step.index == KEY_STEP:
            path.append(Key(<object>step.label))
    if walk.source == NULL:
        raise faults.placed_in_value(fault, path, walk.as_msgspec) from fault.__cause__
    if walk.only_checks:
        raise faults.found_by_check(fault, path)
    data = byte_view(<object>walk.source)
    raise faults.placed_in_input(fault, path, data, offset, walk.as_msgspec) from fault.__cause__


cdef object ask(Walk* walk, Py_ssize_t offset, function, tuple arguments):
    """Call one of the shared Python steps, and place the fault that it may raise."""
    try:
        return function(*arguments)
    except Fault as fault:
        fail(walk, fault, offset)
    except RecursionError:
        fail(walk, faults.out_of_stack(), offset)


cdef int refuse(Walk* walk, Py_ssize_t offset, word, tuple arguments, error) except -1:
    """Place the fault that `word` makes of an error from a program's code, or let that error pass."""
    fault = ask(walk, offset, word, arguments)
    fault.__cause__ = error
    return fail(walk, fault, offset)
