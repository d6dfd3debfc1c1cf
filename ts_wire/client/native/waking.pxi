# Twins of what waiting.py does for each reader that a batch wakes. That file says how it works.

from itertools import repeat

from cpython.contextvars cimport PyContext_Enter, PyContext_Exit


@cython.final
cdef class TaskWaiter:
    cdef public bint _asyncio_future_blocking
    cdef readonly object _loop, callback
    cdef object context, resume_soon

    def __init__(self, loop, resume_soon):
        self._loop, self.resume_soon = loop, resume_soon

    def __await__(self):
        self._asyncio_future_blocking = True
        return repeat(self, 1)

    def add_done_callback(self, callback, *, context):
        self.callback, self.context = callback, context

    def result(self):
        pass

    def done(self):
        return self.callback is None

    def cancelled(self):
        return False

    def cancel(self, msg=None):
        self.wake()
        return False

    def is_taken(self):
        return self.callback is not None

    def wake(self):
        self.resume_soon(self._loop, [self])

    cpdef resume(self):
        callback, context = self.callback, self.context
        if callback is not None:
            self.callback = None
            PyContext_Enter(context)
            try:
                callback(self)
            finally:
                PyContext_Exit(context)


def wake_threads(list items):
    """Wake the threads that wait for these items, and return the waiting tasks by loop."""
    cdef dict tasks = {}
    cdef list on_loop = None
    loop = None
    for item in items:
        waiter = <object>peek(item, stream_at.waiter) if type(item) is stream_class else item.waiter
        if type(waiter) is TaskWaiter:
            if (<TaskWaiter>waiter)._loop is not loop:
                loop = (<TaskWaiter>waiter)._loop
                on_loop = tasks.setdefault(loop, [])
            on_loop.append(waiter)
        elif waiter is not None:
            waiter.wake()
    return tasks


def resume_each(waiters):
    for waiter in waiters:
        if type(waiter) is TaskWaiter:
            (<TaskWaiter>waiter).resume()
        else:
            waiter.resume()
