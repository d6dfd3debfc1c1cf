# The short cut for `gather` in session/backlog.py, for a light row.

from cpython.list cimport PyList_Append

from ts_wire.client.session import backlog

cdef Py_ssize_t ROWS_KEPT_APART = backlog.ROWS_KEPT_APART, LIGHT_TOKENS = backlog.LIGHT_TOKENS

cdef enum:
    # Python sees a row once in so many gathered tokens, and checks the stream's bound then.
    UNCHECKED_TOKENS = 256


cdef bint may_append(stream, gathered, row) except -1:
    cdef Py_ssize_t held = list_size(field_of(gathered, IDS)), tokens = list_size(field_of(row, IDS))
    if held < 0 or held % UNCHECKED_TOKENS + tokens >= UNCHECKED_TOKENS:
        return False
    if field_of(gathered, VERSION) != peek(stream, stream_at.weight_version):
        return False
    if peek(stream, stream_at.wants_rows) == Py_True:
        if len(<object>peek(stream, stream_at.rows)) < ROWS_KEPT_APART:
            return False
    if peek(stream, stream_at.cuts) == Py_None:
        return True
    return peek(stream, stream_at.is_counted) == Py_True and can_be_cut_apart(
        gathered, row, held, tokens
    )


cdef bint can_be_cut_apart(gathered, row, Py_ssize_t held, Py_ssize_t tokens) except -1:
    cdef Py_ssize_t field
    cdef PyObject* old
    cdef PyObject* new
    if max(list_size(field_of(gathered, LOGPROBS)), list_size(field_of(row, LOGPROBS))) < 1:
        held = tokens = 0
    for field in range(LOGPROBS, LOGPROB_IDS + 1):
        if list_size(field_of(gathered, field)) != held or list_size(field_of(row, field)) != tokens:
            return False
    for field in range(PROMPT_COUNT, VERSION):
        old, new = field_of(gathered, field), field_of(row, field)
        if old == new or field == COUNT or LOGPROBS <= field <= DETAIL:
            continue
        if new == Py_None or (field not in (VERIFIED, ACCEPTED) and <object>old != <object>new):
            return False
    return field_of(gathered, DETAIL) == Py_None


cdef int append(stream, gathered, row, bint has_rare_columns) except -1:
    """As `merge_into`, for a row whose rare lists are empty."""
    cdef Py_ssize_t field
    cdef PyObject* new
    cdef PyObject* cuts = peek(stream, stream_at.cuts)
    if 0 <= list_size(cuts) < ROWS_KEPT_APART:
        if list_size(cuts) + len(<object>peek(stream, stream_at.rows)) < ROWS_KEPT_APART:
            add_cut(<object>cuts, gathered)
    extend(gathered, row, IDS)
    extend(gathered, row, LOGPROBS)
    extend(gathered, row, LOGPROB_IDS)
    for field in range(REASON, CACHED_COUNT + 1):
        store(gathered, row_at[field], field_of(row, field))
    for field in range(DETAIL, VERSION if has_rare_columns else DETAIL + 1):
        new = field_of(row, field)
        if new != Py_None and (list_size(new) < 0 or field_of(gathered, field) == Py_None):
            store(gathered, row_at[field], new)
    return 0


cdef inline int extend(gathered, row, Py_ssize_t field) except -1:
    cdef PyObject* new = field_of(row, field)
    cdef Py_ssize_t position
    for position in range(list_size(new)):
        PyList_Append(<object>field_of(gathered, field), <object>PySequence_Fast_ITEMS(new)[position])
    return 0


cdef int add_cut(list cuts, row) except -1:
    cut = <object>field_of(row, COUNT)
    if field_of(row, VERIFIED) != Py_None or field_of(row, ACCEPTED) != Py_None:
        cut = cut, <object>field_of(row, VERIFIED), <object>field_of(row, ACCEPTED)
    return PyList_Append(cuts, cut)
