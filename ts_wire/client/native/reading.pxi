# The short cut for readers.py. It takes a row that is there. If there is none, it sleeps on the
# waiter that the Python reader has left on the feed, unless anything else is to be done first.

from cpython.pythread cimport PyThread_get_thread_ident

cdef extern from "Python.h":
    ctypedef enum PySendResult:
        PYGEN_RETURN, PYGEN_ERROR, PYGEN_NEXT
    PySendResult PyIter_Send(object coroutine, object value, PyObject** result) except PYGEN_ERROR
    PyObject* Py_NewRef(object value)


@cython.final
cdef class QuickReader:
    """Stands in front of a `Reader` of a stream or a group."""

    cdef object reader, feed, rows, take_row, seconds
    cdef object waiter
    cdef unsigned long thread

    def __init__(self, reader, feed, seconds):
        self.reader, self.feed, self.rows, self.seconds = reader, feed, feed.rows, seconds
        self.take_row = feed.rows.popleft

    def __iter__(self):
        return self

    def __aiter__(self):
        return self

    cdef inline bint may_sleep(self) except -1:
        if len(self.rows) or self.waiter is None:
            return False
        feed = self.feed
        if type(feed) is not stream_class:
            return feed.waiter is self.waiter and len(feed.members) and not len(feed.lagging)
        return (
            peek(feed, stream_at.waiter) == <PyObject*>self.waiter
            and peek(feed, stream_at.is_done) == Py_False
            and peek(feed, stream_at.gathered) == Py_None
        )

    cdef remember_waiter(self, unsigned long thread):
        self.waiter = self.feed.waiter
        self.thread = thread if hasattr(self.waiter, "signal") else 0

    def __next__(self):
        waiter = self.waiter
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self.thread == thread and self.may_sleep() and waiter.thread is None:
            try:
                waiter.thread = thread
                waiter.signal.acquire(True, self.seconds)
            except BaseException:
                self.reader.cancel()
                raise
            finally:
                waiter.thread = None
        if not len(self.rows):
            next(self.reader)
            self.remember_waiter(thread)
        return self.take_row()

    def __anext__(self):
        cdef NextRow next_row = NextRow.__new__(NextRow)
        next_row.reader = self
        return next_row

    async def next_in_python(self):
        row = await self.reader.__anext__()
        self.remember_waiter(0)
        return row


@cython.final
@cython.freelist(8)
cdef class NextRow:
    """The coroutine of one `anext`. One made by `async def` would take three objects, not one."""

    cdef QuickReader reader
    cdef TaskWaiter waiter  # once it has slept
    cdef object python  # the coroutine that it has handed over to

    cdef PySendResult advance(self, PyObject** result) except PYGEN_ERROR:
        cdef QuickReader reader = self.reader
        if self.python is None:
            if len(reader.rows):
                row = reader.take_row()
                result[0] = Py_NewRef(row)
                return PYGEN_RETURN
            if self.waiter is None and type(reader.waiter) is TaskWaiter and reader.may_sleep():
                if (<TaskWaiter>reader.waiter).callback is None:
                    self.waiter = <TaskWaiter>reader.waiter
                    self.waiter._asyncio_future_blocking = True
                    result[0] = Py_NewRef(self.waiter)
                    return PYGEN_NEXT
            self.python = reader.next_in_python()
        return PyIter_Send(self.python, None, result)

    def __await__(self):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        return self.send(None)

    def send(self, value):
        return resume_next_row(self)

    def throw(self, kind, *details):
        if self.python is not None:
            return self.python.throw(kind, *details)
        error = details[0] if details and details[0] is not None else kind
        error = error() if isinstance(error, type) else error
        if self.waiter is None or not self.reader.reader.survives(error, self.waiter):
            raise error
        return self.send(None)

    def close(self):
        if self.python is not None:
            self.python.close()


cdef PySendResult send_to_next_row(NextRow self, value, PyObject** result) except PYGEN_ERROR:
    result[0] = NULL
    return self.advance(result)


# Cython has no syntax for `am_send`, and its `__next__` gives each StopIteration a traceback.
cdef extern from *:
    """
    static PyObject *resume_next_row(PyObject *self) {
        PyObject *result;
        if (Py_TYPE(self)->tp_as_async->am_send(self, Py_None, &result) != PYGEN_RETURN) {
            return result;
        }
        PyErr_SetObject(PyExc_StopIteration, result); /* a row is no tuple and no exception */
        Py_DECREF(result);
        return NULL;
    }

    static void set_send(PyTypeObject *cls, void *send) {
        cls->tp_as_async->am_send = (sendfunc)send;
        cls->tp_iternext = resume_next_row;
    }
    """
    object resume_next_row(object next_row)
    void set_send(PyTypeObject* cls, void* send)


set_send(<PyTypeObject*>NextRow, <void*>send_to_next_row)
