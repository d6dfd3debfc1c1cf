# cython: language_level=3, auto_pickle=False, binding=False, cdivision=True
"""The native back end. It handles exact built-in types, and asks Python about everything else."""

import sys
from dataclasses import MISSING

from ts_wire.buffers import byte_view
from ts_wire.codec import faults, formats, frame_table, payloads, plan, structs, tables
from ts_wire.codec.adapt import adapt
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.declaration import declaration_of, redeclaration_listeners
from ts_wire.codec.faults import Fault, Key
from ts_wire.codec.limits import DEEPEST, DEFAULT_LIMITS, Limits
from ts_wire.codec.values import Ext, UnknownFields
from ts_wire.errors import DeclarationError, EncodeError, WireError

include "c_api.pxi"
include "plans.pxi"
include "tags.pxi"
include "walk.pxi"
include "caches.pxi"
include "write_scalars.pxi"
include "write_runs.pxi"
include "write.pxi"
include "read_scalars.pxi"
include "read_runs.pxi"
include "read.pxi"
include "flat.pxi"
include "constructor.pxi"
include "methods.pxi"
include "tables.pxi"
