# Twins of three functions in sockets/context.py, which call pyzmq's own copy of libzmq directly.
# pyzmq runs Python for each frame and each option, and lets go of the GIL for each frame. None of
# these calls blocks, so here it is kept.

import ctypes
import sys

import zmq
import zmq.backend

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.errno cimport EAGAIN, EINTR

from ts_wire.sockets import context

cdef enum:
    # These are part of libzmq's binary interface.
    ZMQ_DONTWAIT = 1
    ZMQ_SNDMORE = 2
    ZMQ_SRCFD = 2
    ZMQ_EVENTS = 15
    # A larger frame takes so long to copy that other threads should run meanwhile.
    MOST_BYTES_WITH_GIL = 1 << 16

cdef struct ZmqMessage:
    uint64_t opaque[8]

cdef struct Libzmq:
    int (*zmq_errno)() noexcept
    int (*zmq_getsockopt)(void* socket, int option, void* value, size_t* size) noexcept
    int (*zmq_send)(void* socket, const void* data, size_t size, int flags) noexcept
    int (*zmq_msg_init)(ZmqMessage* message) noexcept
    int (*zmq_msg_recv)(ZmqMessage* message, void* socket, int flags) noexcept
    void* (*zmq_msg_data)(ZmqMessage* message) noexcept
    size_t (*zmq_msg_size)(ZmqMessage* message) noexcept
    int (*zmq_msg_more)(ZmqMessage* message) noexcept
    int (*zmq_msg_get)(ZmqMessage* message, int property) noexcept
    int (*zmq_msg_close)(ZmqMessage* message) noexcept

cdef Libzmq libzmq


cdef bint find_libzmq() except -1:
    # In the order of the struct above.
    names = "errno getsockopt send msg_init msg_recv msg_data msg_size msg_more msg_get msg_close"
    try:
        # A symbol is looked for in this module, and then in the libraries that it was linked with.
        library = ctypes.CDLL(sys.modules[zmq.backend.Socket.__module__].__file__)
        functions = [getattr(library, f"zmq_{name}") for name in names.split()]
    except (OSError, AttributeError):
        return False
    for index, function in enumerate(functions):
        (<size_t*>&libzmq)[index] = ctypes.cast(function, ctypes.c_void_p).value
    return True


# If this is false, the functions below must not be called.
has_libzmq = find_libzmq()


cdef inline void* handle_of(socket) except? NULL:
    """That of a closed socket is NULL, which libzmq refuses."""
    return <void*><size_t>socket.underlying


cdef int events_of(void* handle) except -1:
    cdef int events
    cdef size_t size = sizeof(events)
    while libzmq.zmq_getsockopt(handle, ZMQ_EVENTS, &events, &size) < 0:
        if libzmq.zmq_errno() != EINTR:
            raise zmq.ZMQError(libzmq.zmq_errno())
    return events


def events(socket):
    return events_of(handle_of(socket))


def receive_with_source(socket):
    cdef void* handle = handle_of(socket)
    cdef ZmqMessage frame
    cdef list frames = []
    libzmq.zmq_msg_init(&frame)
    try:
        # ZMQ delivers all of a message's frames, or none.
        while not frames or libzmq.zmq_msg_more(&frame):
            while libzmq.zmq_msg_recv(&frame, handle, ZMQ_DONTWAIT) < 0:
                if libzmq.zmq_errno() == EAGAIN and not frames:
                    return None
                if libzmq.zmq_errno() != EINTR:
                    raise zmq.ZMQError(libzmq.zmq_errno())
            data = <char*>libzmq.zmq_msg_data(&frame)
            frames.append(PyBytes_FromStringAndSize(data, libzmq.zmq_msg_size(&frame)))
        return libzmq.zmq_msg_get(&frame, ZMQ_SRCFD), frames
    finally:
        libzmq.zmq_msg_close(&frame)


def send(socket, list frames not None):
    cdef void* handle = handle_of(socket)
    cdef Py_ssize_t index
    cdef bytes frame
    for frame in frames:
        if frame is None or len(frame) > MOST_BYTES_WITH_GIL:
            return context.send(socket, frames)
    for index, frame in enumerate(frames):
        flags = ZMQ_DONTWAIT | (ZMQ_SNDMORE if index + 1 < len(frames) else 0)
        while libzmq.zmq_send(handle, <char*>frame, len(frame), flags) < 0:
            if libzmq.zmq_errno() != EINTR:
                # A full queue and a peer that has left both show at the first frame.
                return context.send(socket, frames)
    return True
