# cython: language_level=3, auto_pickle=False, binding=False, wraparound=False
"""A token's way from the socket to its reader."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject

include "slots.pxi"
include "cells.pxi"
include "scanning.pxi"
include "finding.pxi"
include "gathering.pxi"
include "delivery.pxi"
include "waking.pxi"
include "reading.pxi"
include "prompts.pxi"
include "sockets.pxi"
