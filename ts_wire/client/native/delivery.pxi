# The short cut for session/delivery.py. It takes a row that is counted, small, and for a stream
# that runs under its own id. If the stream is gathering, the row's tokens go straight from the
# columns to the gathered row. Only for a reader that iterates is a row made for each.

from cpython.dict cimport PyDict_GetItemWithError
from cpython.list cimport PyList_Append

from ts_wire.client.session import backlog
from ts_wire.codec.tables import REQUIRED

cdef Py_ssize_t ROWS_KEPT_APART = backlog.ROWS_KEPT_APART, LIGHT_TOKENS = backlog.LIGHT_TOKENS
cdef object required = REQUIRED
cdef tuple LISTS_OF_NUMBERS = (
    "output_ids", "decode_ids", "output_token_logprobs_val", "output_token_logprobs_idx"
)

cdef enum:
    # Python sees a row once in so many gathered tokens, and checks the stream's bound then.
    UNCHECKED_TOKENS = 256
    STREAMS_AHEAD = 4


def decode_untracked(family, frames, limits):
    """Decode an output. If it is a batch, hide its lists of numbers from the garbage collector.

    There are three for each token, so each step would start a collection, and that costs as much
    as decoding. They cannot be part of a cycle.
    """
    output = family.decode_frames(frames, limits=limits)
    cdef Py_ssize_t index
    cdef PyObject* numbers
    for name in LISTS_OF_NUMBERS:
        column = getattr(output, name, None)
        for index in range(list_size(<PyObject*>column)):
            numbers = PySequence_Fast_ITEMS(<PyObject*>column)[index]
            if list_size(numbers) >= 0:
                PyObject_GC_UnTrack(numbers)
    return output


def deliver_columns(columns, dict running, list changed, double now, deliver, finish):
    """Call `deliver` with each row that is not taken here, and `finish` with a stream that ends.

    Return False, with nothing done, if a column is ragged or no list.
    """
    cdef Step step = Step.__new__(Step)
    cdef Py_ssize_t index, offset
    cdef PyObject* found
    if not step.find_cells(columns.values, columns.plan.fillers):
        return False
    step.changed, step.now, step.timeout = changed, now, -1
    # Between steps the streams leave the processor's caches. So all are asked for at once.
    cdef list streams = [None] * step.count
    for index in range(step.count):
        found = PyDict_GetItemWithError(running, <object>step.cell(RID, index))
        if found != NULL and type(<object>found) is stream_class:
            streams[index] = <object>found
            for offset in range(0, (<PyTypeObject*>stream_class).tp_basicsize, 64):
                prefetch(<char*>found + offset)
    for index in range(step.count):
        if index + STREAMS_AHEAD < step.count:
            prefetch_unread(streams[index + STREAMS_AHEAD])
        stream = streams[index]
        if stream is None or not step.take(stream, index):
            deliver(step.make_row(index))
        elif <object>step.cell(REASON, index):
            finish(stream)
    return True


cdef inline void prefetch_unread(stream) noexcept:
    if stream is not None:
        prefetch(peek(stream, stream_at.rows))
        prefetch(peek(stream, stream_at.cuts))
        prefetch(peek(stream, stream_at.gathered))
        prefetch(<char*>peek(stream, stream_at.gathered) + 64)
        prefetch(<char*>peek(stream, stream_at.gathered) + 128)


cdef int add_cut(list cuts, row) except -1:
    cut = <object>peek(row, row_at[COUNT])
    if peek(row, row_at[VERIFIED]) != Py_None or peek(row, row_at[ACCEPTED]) != Py_None:
        cut = cut, <object>peek(row, row_at[VERIFIED]), <object>peek(row, row_at[ACCEPTED])
    return PyList_Append(cuts, cut)


@cython.final
cdef class Step:
    """One batch, on its way to the streams."""

    cdef tuple columns, fillers
    cdef PyObject** cells[FIELDS]  # each column's items, or NULL if it is not in use
    cdef Py_ssize_t count
    cdef bint has_rare_columns
    cdef list changed
    # Most streams have the same timeout, and so can share one deadline.
    cdef double now, timeout
    cdef object deadline
    # Most are in the same group too, if in any.
    cdef object group
    cdef list group_step

    cdef bint find_cells(self, tuple columns, tuple fillers) except -1:
        cdef Py_ssize_t field
        self.columns, self.fillers = columns, fillers
        self.count = list_size(<PyObject*>columns[RID])
        for field in range(FIELDS):
            column = columns[field]
            if list_size(<PyObject*>column) == self.count > 0:
                self.cells[field] = PySequence_Fast_ITEMS(<PyObject*>column)
                self.has_rare_columns |= field > DETAIL
            elif column or fillers[field] is required:
                return False
        return True

    cdef inline PyObject* cell(self, Py_ssize_t field, Py_ssize_t index) noexcept:
        """For a column that is not in use this is its filler, in which `list` stands for []."""
        if self.cells[field] != NULL:
            return self.cells[field][index]
        return PySequence_Fast_ITEMS(<PyObject*>self.fillers)[field]

    cdef object make_row(self, Py_ssize_t index):
        cdef Py_ssize_t field
        cdef PyObject* value
        row = allocate(<PyTypeObject*>row_class)
        for field in range(FIELDS):
            value = self.cell(field, index)
            if value == <PyObject*>list:
                empty = []
                value = <PyObject*>empty
            store(row, row_at[field], value)
        # What the wire gave it cannot lead back to it.
        PyObject_GC_UnTrack(<PyObject*>row)
        return row

    cdef bint take(self, stream, Py_ssize_t index) except -1:
        """Return False, with nothing done, to leave the row to Python."""
        cdef Py_ssize_t tokens = list_size(self.cell(IDS, index))
        cdef long long count = natural(self.cell(COUNT, index))
        cdef long long received = natural(peek(stream, stream_at.received))
        if not 0 <= tokens < LIGHT_TOKENS or received < 0 or count != received + tokens:
            return False
        if peek(stream, stream_at.is_done) != Py_False:
            return False
        if peek(stream, stream_at.may_straddle) != Py_False:
            if peek(stream, stream_at.weight_version) != Py_None:
                return False
        if self.has_rare_columns and self.has_further_logprobs(index):
            return False
        gathered = <object>peek(stream, stream_at.gathered)
        if gathered is None:
            if not self.pass_on(stream, self.make_row(index)):
                return False
        elif self.may_append(stream, gathered, index, tokens):
            self.append(stream, gathered, index)
            if peek(stream, stream_at.wants_rows) == Py_True:
                self.changed.append(stream)
        else:
            return False
        cdef double timeout = <object>peek(stream, stream_at.timeout)
        if timeout != self.timeout:
            self.timeout, self.deadline = timeout, self.now + timeout
        store(stream, stream_at.deadline, <PyObject*>self.deadline)
        store(stream, stream_at.received, self.cell(COUNT, index))
        return True

    cdef bint has_further_logprobs(self, Py_ssize_t index) noexcept:
        cdef Py_ssize_t field
        for field in range(FIRST_RARE_LIST, VERSION):
            if list_size(self.cell(field, index)) > 0:
                return True
        return False

    cdef bint pass_on(self, stream, row) except -1:
        """Give the row to the reader, or begin to gather. No other thread can run meanwhile."""
        store(row, row_at[VERSION], peek(stream, stream_at.weight_version))
        if peek(stream, stream_at.wants_rows) != Py_True:
            store(stream, stream_at.gathered, <PyObject*>row)
            return True
        rows, group = <object>peek(stream, stream_at.rows), <object>peek(stream, stream_at.group)
        cdef Py_ssize_t unread = len(rows)
        if unread >= ROWS_KEPT_APART:
            return False
        if group is not None and group is not self.group and len(group.rows) < ROWS_KEPT_APART:
            self.group, self.group_step = group, group.step
        if group is not None and group is self.group and not unread:
            self.group_step.append(row)
        else:
            rows.append(row)
            self.changed.append(stream)
        return True

    cdef bint may_append(self, stream, gathered, Py_ssize_t index, Py_ssize_t tokens) except -1:
        cdef Py_ssize_t held = list_size(peek(gathered, row_at[IDS]))
        cdef PyObject* cuts = peek(stream, stream_at.cuts)
        if held < 0 or held % UNCHECKED_TOKENS + tokens >= UNCHECKED_TOKENS:
            return False
        if peek(gathered, row_at[VERSION]) != peek(stream, stream_at.weight_version):
            return False
        if peek(stream, stream_at.wants_rows) == Py_True:
            if len(<object>peek(stream, stream_at.rows)) < ROWS_KEPT_APART:
                return False
        if cuts == Py_None:
            return True
        return peek(stream, stream_at.is_counted) == Py_True and self.can_be_cut_apart(
            gathered, index, held, tokens
        )

    cdef bint can_be_cut_apart(
        self, gathered, Py_ssize_t index, Py_ssize_t held, Py_ssize_t tokens
    ) except -1:
        """As in session/backlog.py."""
        cdef Py_ssize_t field
        cdef PyObject* old
        cdef PyObject* new
        if max(list_size(peek(gathered, row_at[LOGPROBS])), list_size(self.cell(LOGPROBS, index))) < 1:
            held = tokens = 0
        for field in range(LOGPROBS, LOGPROB_IDS + 1):
            if list_size(peek(gathered, row_at[field])) != held:
                return False
            if max(list_size(self.cell(field, index)), 0) != tokens:
                return False
        for field in range(PROMPT_COUNT, VERSION):
            old, new = peek(gathered, row_at[field]), self.cell(field, index)
            if old == new or field == COUNT or LOGPROBS <= field <= DETAIL:
                continue
            if new == Py_None or (field not in (VERIFIED, ACCEPTED) and <object>old != <object>new):
                return False
        return peek(gathered, row_at[DETAIL]) == Py_None

    cdef int append(self, stream, gathered, Py_ssize_t index) except -1:
        """As `merge_into`, for a row whose rare lists are empty."""
        cdef Py_ssize_t field
        cdef PyObject* new
        cdef PyObject* cuts = peek(stream, stream_at.cuts)
        if 0 <= list_size(cuts) < ROWS_KEPT_APART:
            if list_size(cuts) + len(<object>peek(stream, stream_at.rows)) < ROWS_KEPT_APART:
                add_cut(<object>cuts, gathered)
        self.extend(gathered, IDS, index)
        self.extend(gathered, LOGPROBS, index)
        self.extend(gathered, LOGPROB_IDS, index)
        for field in range(REASON, CACHED_COUNT + 1):
            store(gathered, row_at[field], self.cell(field, index))
        for field in range(DETAIL, VERSION if self.has_rare_columns else DETAIL + 1):
            new = self.cell(field, index)
            if new != Py_None and (list_size(new) < 0 or peek(gathered, row_at[field]) == Py_None):
                store(gathered, row_at[field], new)
        return 0

    cdef inline int extend(self, gathered, Py_ssize_t field, Py_ssize_t index) except -1:
        cdef PyObject* new = self.cell(field, index)
        cdef Py_ssize_t position
        for position in range(list_size(new)):
            target = <object>peek(gathered, row_at[field])
            PyList_Append(target, <object>PySequence_Fast_ITEMS(new)[position])
        return 0
