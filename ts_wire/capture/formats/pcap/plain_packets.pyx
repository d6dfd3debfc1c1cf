# cython: language_level=3, wraparound=False
"""Reads runs of plain packets in one native loop. It is optional, and changes no result.

Nearly every packet of a capture is plain: whole, TCP straight over IP, neither opening nor closing,
and either empty or the very next of a flow whose role is settled. This does for those what
`read_pcap` does, and stops at the first that is anything else. `byte` checks every index.
"""

cimport cython

cdef enum:
    # So that the messages are still in the processor's cache when they are decoded.
    MOST_MESSAGES = 64
    TCP = 6
    ACK = 0x10
    STATE_FLAGS = 0x17
    MORE = 1
    LONG = 2
    ENHANCED_BLOCK = 6

ctypedef unsigned long long Number


@cython.final
cdef class PlainPackets:
    """Adds to `messages`. `flows` are the capture's by key, and `message_type` makes a message."""

    cdef dict flows
    cdef list messages
    cdef object message_type
    cdef bytes data
    cdef const unsigned char* start
    cdef size_t size

    def __init__(self, dict flows not None, list messages not None, message_type):
        self.flows, self.messages, self.message_type = flows, messages, message_type

    def in_pcap(self, bytes data not None, Py_ssize_t at, double ticks, tuple link not None):
        """Take the little-endian pcap records from `at` on, and return where the rest starts."""
        cdef long long end, captured
        cdef Py_ssize_t skipped, type_at
        skipped, type_at = link
        self.look_at(data)
        while at + 16 <= len(data) and len(self.messages) < MOST_MESSAGES:
            captured = self.little(at + 8)
            end = at + 16 + captured
            if end > len(data):
                break
            time = self.little(at) + self.little(at + 4) / ticks
            if not self.take(at + 16, end, skipped, type_at, time):
                break
            at = end
        return at

    def in_pcapng(self, bytes data not None, Py_ssize_t at, list interfaces not None, dict links):
        """The same for little-endian pcapng blocks."""
        cdef long long length, end
        cdef Py_ssize_t skipped, type_at
        self.look_at(data)
        while at + 32 <= len(data) and len(self.messages) < MOST_MESSAGES:
            length, end = self.little(at + 4), at + 28 + self.little(at + 20)
            if self.little(at) != ENHANCED_BLOCK or length & 3 or at + length > len(data):
                break
            if end > at + length - 4 or self.little(at + 8) >= <Number>len(interfaces):
                break
            link, ticks, epoch = interfaces[self.little(at + 8)]
            if link not in links:
                break
            skipped, type_at = links[link]
            # As Python integers: a double cannot hold nanoseconds since 1970.
            count = <object>(self.little(at + 12) << 32 | self.little(at + 16))
            if not self.take(at + 28, end, skipped, type_at, epoch + count / ticks):
                break
            at += length
        return at

    cdef look_at(self, bytes data):
        if data is not self.data:
            self.data, self.start, self.size = data, data, len(data)

    cdef inline int byte(self, Py_ssize_t at) except -1:
        if <size_t>at >= self.size:
            raise IndexError(at)
        return self.start[at]

    cdef inline Number little(self, Py_ssize_t at) except? 0xFFFFFFFFFFFFFFFF:
        cdef Number value = 0
        cdef Py_ssize_t index
        for index in range(4):
            value |= <Number>self.byte(at + index) << 8 * index
        return value

    cdef inline Number big(self, Py_ssize_t at, Py_ssize_t size) except? 0xFFFFFFFFFFFFFFFF:
        cdef Number value = 0
        cdef Py_ssize_t index
        for index in range(size):
            value = value << 8 | self.byte(at + index)
        return value

    cdef bint take(
        self, Py_ssize_t start, Py_ssize_t end, Py_ssize_t skipped, Py_ssize_t type_at, time
    ) except -1:
        """Take one packet if it is plain. `type_at` is where its EtherType is, or -1."""
        cdef Py_ssize_t ip = start + skipped, tcp, addresses, stop, body
        cdef Number ether_type, seq
        if ip + 40 > end:
            return False
        if self.byte(ip) == 0x45 and self.byte(ip + 9) == TCP and not self.big(ip + 6, 2) & 0x3FFF:
            ether_type, addresses, tcp, stop = 0x0800, ip + 12, ip + 20, ip + self.big(ip + 2, 2)
        elif self.byte(ip) >> 4 == 6 and self.byte(ip + 6) == TCP and ip + 60 <= end:
            ether_type, addresses, tcp = 0x86DD, ip + 8, ip + 40
            stop = tcp + self.big(ip + 4, 2)
        else:
            return False
        if type_at >= 0 and self.big(start + type_at, 2) != ether_type:
            return False
        body = tcp + (self.byte(tcp + 12) >> 4 << 2)
        if not tcp < body <= stop <= end or self.byte(tcp + 13) & STATE_FLAGS != ACK:
            return False
        flow = self.flows.get(self.data[addresses : tcp + 4])
        if flow is None:
            return False
        seq, reassembler = self.big(tcp + 4, 4), flow.tcp
        cdef bint is_next = seq == <Number>reassembler.next_seq
        if body == stop:
            flow.last_seq = None if is_next else <object>seq
            flow.last_ack = self.big(tcp + 8, 4)
            return True
        if not is_next or not flow.is_settled:
            return False
        reassembler.next_seq = (seq + stop - body) & 0xFFFFFFFFULL
        zmtp = flow.zmtp
        if zmtp.is_between_messages:
            body = self.take_messages(flow, body, stop, time)
        if body < stop:
            for frames in zmtp.feed(self.data[body:stop]):
                self.add(flow, frames, time)
        return True

    cdef Py_ssize_t take_messages(self, flow, Py_ssize_t at, Py_ssize_t stop, time) except -1:
        """Take the whole ZMTP messages from `at` on, and return where the rest starts."""
        cdef Py_ssize_t taken = at, body
        cdef Number size
        cdef unsigned char flags
        cdef list frames = []
        while at + 2 <= stop:
            flags = self.byte(at)
            body = at + 9 if flags & LONG else at + 2
            if flags > MORE | LONG or body > stop:
                break
            size = self.big(at + 1, body - at - 1)
            # An empty message may be the start of a run of zeros, which `ZmtpReader` judges.
            if size > <Number>(stop - body) or not (size or flags or frames):
                break
            at = body + size
            frames.append(self.data[body:at])
            if not flags & MORE:
                self.add(flow, frames, time)
                frames, taken = [], at
        return taken

    cdef add(self, flow, frames, time):
        self.messages.append(
            self.message_type(
                frames, time, flow.socket, flow.sender, flow.engine, flow.peer, None, flow.address
            )
        )
