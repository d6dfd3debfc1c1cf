# Finds the rows in a batch's bytes. Decoding the batch would make three lists and a string for each
# token, and nearly all of them would be thrown away at once.
#
# One pass notes where each cell begins, and checks that it is plain (see cells.pxi). A row with any
# other cell, such as a map that says why it ended, is *unusual*. Those rows are copied into a
# smaller batch, which the codec decodes. If anything is wrong, the scan gives up before a row has
# been delivered, and the codec then finds the fault in the whole batch.

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcmp

import msgpack

from ts_wire.codec.annotations import struct_of
from ts_wire.codec.memory import MOST_COST_PER_BYTE
from ts_wire.codec.tables import REQUIRED
from ts_wire.errors import DecodeError

cdef enum:
    MOST_COLUMNS = 64
    # The batch, a column, a cell, and an empty array in that.
    PLAIN_DEPTH = 4

cdef struct Text:
    const uint8_t* start
    Py_ssize_t size

# Where a field of a row gets its value.
cdef struct Source:
    Py_ssize_t offset
    uint32_t* cells
    PyObject* filler

# A field of the batch. `kinds` are those that it takes itself.
cdef struct Column:
    int kinds, cell_kinds, item_kinds
    bint is_required, may_be_ragged


@cython.final
cdef class Scanner:
    """Scans the batches of one class.

    Args:
        sample: The `Columns` of any such batch.
        columns_of: Gives those of another.
        may_be_ragged: A column that is neither empty nor full is unused, and no fault.
    """

    cdef object cls, columns_of, limits
    cdef bytes tag
    cdef tuple fillers
    cdef Py_ssize_t most_bytes, column_count, fewest_columns
    cdef Column columns[MOST_COLUMNS]
    cdef Py_ssize_t column_of[VERSION]  # for each field of a row that travels

    def __init__(self, sample, columns_of, bint may_be_ragged, limits):
        self.cls, self.columns_of, self.limits = type(sample.batch), columns_of, limits
        self.tag, self.fillers = msgpack.packb(self.cls.tag()), sample.plan.fillers
        # A payload that is no larger than this cannot exceed a limit with plain values.
        most = min(limits.max_bytes, limits.max_values, limits.max_memory // MOST_COST_PER_BYTE)
        self.most_bytes = min(most, 1 << 30) if limits.max_depth >= PLAIN_DEPTH else 0
        plan = struct_of(self.cls.__wire__)
        if len(plan.fields) > MOST_COLUMNS:
            raise ValueError(f"{plan.tag} has more than {MOST_COLUMNS} fields")
        for position, field in enumerate(plan.fields):
            kinds, cell_kinds, item_kinds = [*plain_kinds(field.node), 0, 0][:3]
            self.columns[position] = Column(kinds, cell_kinds, item_kinds, False, may_be_ragged)
            self.column_count = position + 1
            self.fewest_columns = position + 1 if field.required else self.fewest_columns
        if plan.positions[sample.names[RID]]:
            raise ValueError(f"{plan.tag} does not begin with its ids")
        cdef Column* column
        for index, name in enumerate(sample.names):
            self.column_of[index] = plan.positions[name]
            column = &self.columns[self.column_of[index]]
            column.is_required |= self.fillers[index] is REQUIRED
            column.cell_kinds &= ~MAP
            column.item_kinds &= ~MAP

    def scan(self, list frames not None):
        """Return the batch as `Scanned`, or None to leave these frames to the codec."""
        if len(frames) != 1 or type(frames[0]) is not bytes or len(frames[0]) > self.most_bytes:
            return None
        cdef bytes payload = frames[0]
        cdef const uint8_t* at = payload
        cdef const uint8_t* end = at + len(payload)
        if not starts_with(at, end, ARRAY) or length_at(at) <= self.fewest_columns:
            return None
        at += heads[at[0]].size
        if end - at < len(self.tag) or memcmp(at, <char*>self.tag, len(self.tag)):
            return None
        cdef Scanned batch = Scanned.__new__(Scanned)
        batch.scanner, batch.payload, batch.start, batch.end = self, payload, payload, end
        return batch if batch.find_cells(at + len(self.tag)) else None


@cython.final
cdef class Scanned:
    """A valid batch, in which the cells have been found."""

    cdef Scanner scanner
    cdef bytes payload
    cdef const uint8_t* start
    cdef const uint8_t* end
    cdef Py_ssize_t count
    cdef uint32_t* offsets
    # For each full column, where its cells begin and where the last one ends. Otherwise NULL.
    cdef uint32_t* cells[MOST_COLUMNS]
    cdef const uint8_t* column_starts[MOST_COLUMNS + 1]
    cdef dict unusual  # the decoded rows, by index
    cdef bint has_rare_columns
    # A row's fields but for its id: first those that have a column, then those that get a filler.
    cdef Source sources[FIELDS]
    cdef Py_ssize_t columns_in_use

    def __dealloc__(self):
        PyMem_Free(self.offsets)

    cdef bint find_cells(self, const uint8_t* at) except -1:
        cdef Scanner scanner = self.scanner
        cdef Py_ssize_t position, sent = length_at(self.start) - 1
        cdef Py_ssize_t known = min(sent, scanner.column_count)
        # The first column holds the ids, and so says how many rows there are.
        if not starts_with(at, self.end, ARRAY):
            return False
        self.count, self.unusual = length_at(at), {}
        if not 0 < self.count <= self.end - at:
            return False
        # Each cell takes at least a byte.
        self.offsets = <uint32_t*>PyMem_Malloc((self.end - at + MOST_COLUMNS) * sizeof(uint32_t))
        if self.offsets == NULL:
            raise MemoryError
        cdef uint32_t* free = self.offsets
        for position in range(known):
            self.column_starts[position] = at
            if starts_with(at, self.end, ARRAY) and length_at(at) == self.count:
                self.cells[position], free = free, free + self.count + 1
                at = self.past_full(at, &scanner.columns[position], self.cells[position])
            else:
                at = self.past_other(at, &scanner.columns[position])
            if at == NULL:
                return False
        self.column_starts[known] = at
        self.find_sources()
        if self.unusual or sent > known or at != self.end:
            return self.decode_the_rest(known)
        return True

    cdef void find_sources(self) noexcept:
        cdef PyObject** fillers = PySequence_Fast_ITEMS(<PyObject*>self.scanner.fillers)
        cdef Py_ssize_t field, last = FIELDS - 1
        cdef uint32_t* cells
        for field in range(RID + 1, FIELDS):
            cells = self.cells[self.scanner.column_of[field]] if field < VERSION else NULL
            if cells == NULL:
                last -= 1
                self.sources[last] = Source(row_at[field], NULL, fillers[field])
            else:
                self.sources[self.columns_in_use] = Source(row_at[field], cells, NULL)
                self.columns_in_use += 1
                self.has_rare_columns |= field > DETAIL

    cdef const uint8_t* past_full(self, const uint8_t* at, Column* column, uint32_t* cells) except? NULL:
        cdef Py_ssize_t index
        cdef const uint8_t* past
        cdef const uint8_t* start = self.start
        cdef const uint8_t* end = self.end
        cdef int kinds = column.cell_kinds, item_kinds = column.item_kinds
        if not column.kinds & ARRAY:
            return NULL
        at += heads[at[0]].size
        for index in range(self.count):
            cells[index] = at - start
            past = past_plain(at, end, kinds, item_kinds)
            if past == NULL:
                past = past_any(at, end)
                if past == NULL:
                    return NULL
                self.unusual[index] = None
            at = past
        cells[self.count] = at - self.start
        return at

    cdef const uint8_t* past_other(self, const uint8_t* at, Column* column) noexcept:
        """Pass a column that is not in use, or a field that is no column."""
        if column.is_required:
            return NULL
        if not starts_with(at, self.end, column.kinds & ARRAY):
            return past_single(at, self.end, column.kinds)
        cdef int64_t left = length_at(at)
        if left and not column.may_be_ragged:
            return NULL
        at += heads[at[0]].size
        while left and at != NULL:
            at, left = past_plain(at, self.end, column.cell_kinds, column.item_kinds), left - 1
        return at

    cdef bint decode_the_rest(self, Py_ssize_t known) except -1:
        """Have the codec read the unusual rows, and whatever follows the fields that we know."""
        cdef list indexes = sorted(self.unusual)
        cdef Py_ssize_t position, index
        cdef uint32_t* cells
        cdef const uint8_t* at
        rest = bytearray(self.start[: self.column_starts[0] - self.start])
        for position in range(known):
            cells, at = self.cells[position], self.column_starts[position]
            if cells != NULL:
                rest += b"\xdd" + (<object>len(indexes)).to_bytes(4, "big")
                for index in indexes:
                    rest += self.start[cells[index] : cells[index + 1]]
            elif heads[at[0]].kind == ARRAY:
                rest += b"\x90"
            else:
                rest += at[: self.column_starts[position + 1] - at]
        rest += self.column_starts[known][: self.end - self.column_starts[known]]
        try:
            batch = self.scanner.cls.decode(bytes(rest), limits=self.scanner.limits)
            self.unusual = dict(zip(indexes, self.scanner.columns_of(batch).rows()))
        except DecodeError:
            return False
        return True

    cdef inline bint is_unusual(self, Py_ssize_t index) except -1:
        return len(self.unusual) and index in self.unusual

    cdef inline Text rid(self, Py_ssize_t index) noexcept:
        cdef const uint8_t* at = self.start + self.cells[0][index]
        return Text(at + heads[at[0]].size, length_at(at))

    cdef int fill(self, row, Py_ssize_t index) except -1:
        """Set all but the id of a row that is not unusual. Nobody else may have that object."""
        cdef Source* source = self.sources
        cdef Source* first_unused = source + self.columns_in_use
        cdef Source* end = source + FIELDS - 1
        cdef const uint8_t* start = self.start
        cdef PyObject** place
        while source < first_unused:
            put_plain(slot_at(<PyObject*>row, source.offset), start + source.cells[index])
            source += 1
        while source < end:
            place = slot_at(<PyObject*>row, source.offset)
            if source.filler == <PyObject*>list:
                put_plain(place, b"\x90")
            else:
                put(place, source.filler)
            source += 1
        # On the internal link a request that still runs has nil for a reason.
        if field_of(row, REASON) == Py_None:
            store(row, row_at[REASON], <PyObject*>"")
        return 0
