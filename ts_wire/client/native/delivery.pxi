# The short cut for session/delivery.py. It takes a row that is counted, small, and for a stream
# that runs under its own id.
#
# Making and freeing a row costs more than all else here, so rows are used again. If a stream is
# gathering, its cells pass through one scratch row. A row that goes to a reader is remembered, and
# two steps later it is filled anew, provided that nothing else refers to it by then.

cdef enum:
    # A reader usually still holds its last row when the next one is made.
    ROWS_FOR_EACH_STREAM = 2
    # How many rows ahead of its use an object is asked into the processor's caches.
    AHEAD = 3


cdef inline bint is_row(PyObject* value) noexcept:
    return <PyObject*>Py_TYPE(value) == <PyObject*>row_class


cdef inline object unshared_row(PyObject** place):
    """Return the row that is kept here, or a new one in its place if someone else has that."""
    if Py_REFCNT(place[0]) != 1 or not is_row(place[0]):
        # What the wire gives it cannot lead back to it, so the collector need not see it.
        row = allocate_hidden(row_class)
        put(place, <PyObject*>row)
    return <object>place[0]


cdef inline void prefetch_row(PyObject* far, PyObject* nearer, PyObject* nearest) noexcept:
    """Ask for one row, for the fields of the row before it, and for the ids of a third."""
    cdef Py_ssize_t field
    cdef PyObject* ids
    prefetch_object(far, row_class)
    if is_row(nearer):
        for field in range(IDS, LOGPROB_IDS + 1):
            # This is where a list keeps its size.
            prefetch(<char*>field_of(<object>nearer, field) + sizeof(PyObject))
        prefetch(field_of(<object>nearer, IDS))
    if is_row(nearest):
        ids = field_of(<object>nearest, IDS)
        if list_size(ids) > 0:
            prefetch(&PySequence_Fast_ITEMS(ids)[list_size(ids) - 1])


cdef inline PyObject* gathered_by(list streams, Py_ssize_t index) noexcept:
    cdef PyObject* stream = Py_None
    if index < len(streams):
        stream = PySequence_Fast_ITEMS(<PyObject*>streams)[index]
    return stream if stream == Py_None else peek(<object>stream, stream_at.gathered)


@cython.final
cdef class Dealer:
    """Deals the rows of a session's batches out to its streams."""

    cdef dict running
    cdef Finder finder
    cdef list changed
    # The rows that readers were given last, in a ring.
    cdef list dealt
    cdef Py_ssize_t turn
    # The rest holds for one batch. Most streams have the same timeout, and can share a deadline.
    cdef double now, timeout
    cdef object deadline
    # Most are in the same group too, if in any.
    cdef object group
    cdef list group_step
    cdef bint has_rare_columns

    def __init__(self, dict running not None, list changed not None):
        self.running, self.changed, self.dealt = running, changed, []
        self.finder = Finder(running)

    def deal(self, Scanned batch not None, double now, deliver, finish):
        """Call `deliver` with each row that is not taken here, and `finish` with a stream that ends.

        Return the first stream that was found, or None.
        """
        cdef Py_ssize_t index
        cdef list streams = self.finder.streams_of(batch), scratch = [None]
        cdef PyObject** place
        self.now, self.timeout, self.has_rare_columns = now, -1, batch.has_rare_columns
        self.fit_ring()
        first = None
        for index in range(batch.count):
            stream = streams[index]
            if batch.is_unusual(index):
                deliver(batch.unusual[index])
                continue
            if stream is not None and is_reading(stream):
                place = self.next_in_ring(streams, index)
            else:
                place = PySequence_Fast_ITEMS(<PyObject*>scratch)
                prefetch_gathered(streams, index)
            row = None  # or this would count as someone who has it
            row = unshared_row(place)
            batch.fill(row, index)
            if stream is None:
                row.rid = new_ascii(batch.rid(index).start, batch.rid(index).size)
            else:
                store(row, row_at[RID], peek(stream, stream_at.rid))
            first = stream if first is None else first
            if stream is None or not self.take(stream, row):
                # It may grow there, so it must not be kept alive here.
                put(place, Py_None)
                deliver(row)
            elif <str>field_of(row, REASON):
                finish(stream)
        self.group = self.group_step = None
        self.fit_ring()
        return first

    cdef int fit_ring(self) except -1:
        cdef Py_ssize_t size = max(ROWS_FOR_EACH_STREAM * len(self.running), 1)
        if size != len(self.dealt):
            self.dealt[size:] = [None] * (size - len(self.dealt))
            self.turn %= size
        return 0

    cdef inline PyObject** next_in_ring(self, list streams, Py_ssize_t index) noexcept:
        cdef PyObject** ring = PySequence_Fast_ITEMS(<PyObject*>self.dealt)
        cdef Py_ssize_t size = len(self.dealt), turn = self.turn
        self.turn = turn + 1 if turn + 1 < size else 0
        if turn + 3 * AHEAD < size:
            prefetch_row(ring[turn + 3 * AHEAD], ring[turn + 2 * AHEAD], ring[turn + AHEAD])
        if index + AHEAD < len(streams) and streams[index + AHEAD] is not None:
            prefetch(peek(streams[index + AHEAD], stream_at.rows))
        return &ring[turn]

    cdef bint take(self, stream, row) except -1:
        """Return False, with nothing done, to leave the row to Python."""
        cdef Py_ssize_t tokens = list_size(field_of(row, IDS))
        cdef long long count = natural(field_of(row, COUNT))
        cdef long long received = natural(peek(stream, stream_at.received))
        if not 0 <= tokens < LIGHT_TOKENS or received < 0 or count != received + tokens:
            return False
        if peek(stream, stream_at.is_done) != Py_False:
            return False
        if peek(stream, stream_at.may_straddle) != Py_False:
            if peek(stream, stream_at.weight_version) != Py_None:
                return False
        if self.has_rare_columns and has_further_logprobs(row):
            return False
        gathered = <object>peek(stream, stream_at.gathered)
        if gathered is None:
            if not self.pass_on(stream, row):
                return False
        elif may_append(stream, gathered, row):
            append(stream, gathered, row, self.has_rare_columns)
            if peek(stream, stream_at.wants_rows) == Py_True:
                self.changed.append(stream)
        else:
            return False
        cdef double timeout = <object>peek(stream, stream_at.timeout)
        if timeout != self.timeout:
            self.timeout, self.deadline = timeout, self.now + timeout
        store(stream, stream_at.deadline, <PyObject*>self.deadline)
        store(stream, stream_at.received, field_of(row, COUNT))
        return True

    cdef bint pass_on(self, stream, row) except -1:
        """Give the row to the reader, or begin to gather. No other thread can run meanwhile."""
        rows, group = <object>peek(stream, stream_at.rows), <object>peek(stream, stream_at.group)
        cdef bint wants_rows = peek(stream, stream_at.wants_rows) == Py_True
        cdef Py_ssize_t unread = len(rows) if wants_rows else 0
        if unread >= ROWS_KEPT_APART:
            return False
        store(row, row_at[VERSION], peek(stream, stream_at.weight_version))
        if not wants_rows:
            store(stream, stream_at.gathered, <PyObject*>row)
            return True
        if group is not None and group is not self.group and len(group.rows) < ROWS_KEPT_APART:
            self.group, self.group_step = group, group.step
        if group is not None and group is self.group and not unread:
            self.group_step.append(row)
        else:
            rows.append(row)
            self.changed.append(stream)
        return True


cdef inline bint is_reading(stream) noexcept:
    return (
        peek(stream, stream_at.wants_rows) == Py_True and peek(stream, stream_at.gathered) == Py_None
    )


cdef inline void prefetch_gathered(list streams, Py_ssize_t index) noexcept:
    prefetch_row(
        gathered_by(streams, index + 3 * AHEAD),
        gathered_by(streams, index + 2 * AHEAD),
        gathered_by(streams, index + AHEAD),
    )
    if index + AHEAD < len(streams) and streams[index + AHEAD] is not None:
        prefetch(peek(streams[index + AHEAD], stream_at.rows))
        prefetch(peek(streams[index + AHEAD], stream_at.cuts))


cdef bint has_further_logprobs(row) noexcept:
    cdef Py_ssize_t field
    for field in range(FIRST_RARE_LIST, VERSION):
        if list_size(field_of(row, field)) > 0:
            return True
    return False
