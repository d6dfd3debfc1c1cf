# cython: language_level=3, auto_pickle=False, binding=False, cdivision=True
"""The native back end. It handles exact built-in types, and asks Python about everything else.

A type's plan is compiled to C structs (plans.pxi), which the readers and writers then walk. Three
rules keep that safe:

- Python code may run in the middle of a walk: ours, a program's, another thread's or the garbage
  collector's. All of it can reach any object that the collector tracks, through `gc.get_objects`.
  So a list, dict or struct is hidden from the collector (`hide`) until it is whole (`show`),
  unless nothing between those two moments can run Python code.
- The walk recurses, so each level checks that the thread has stack left (stack.h).
- What relies on CPython's internals is in internals.h and int_table.h, which list each of them.
"""

import array
import sys
from dataclasses import MISSING

from ts_wire.buffers import byte_view
from ts_wire.codec import (
    collisions, faults, formats, frame_table, hints, memory, payloads, plan, refinements, stand_ins,
    structs, tables,
)
from ts_wire.codec.adapt import adapt
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.declaration import declaration_of, redeclaration_listeners
from ts_wire.codec.faults import Fault, Key
from ts_wire.codec.limits import DEEPEST, DEFAULT_LIMITS, Limits
from ts_wire.codec.values import Ext, UnknownFields, as_token_array, loaded_from_msgspec
from ts_wire.codec.values import are_below as are_below_in_python
from ts_wire.errors import DeclarationError, WireError

include "c_api.pxi"
include "plans.pxi"
include "shapes.pxi"
include "tags.pxi"
include "walk.pxi"
include "caches.pxi"
include "write_scalars.pxi"
include "write_runs.pxi"
include "write_arrays.pxi"
include "write.pxi"
include "write_structs.pxi"
include "write_by_class.pxi"
include "read_scalars.pxi"
include "read_runs.pxi"
include "memory.pxi"
include "token_arrays.pxi"
include "read.pxi"
include "read_maps.pxi"
include "read_structs.pxi"
include "read_hooks.pxi"
include "flat.pxi"
include "constructor.pxi"
include "methods.pxi"
include "coders.pxi"
include "tables.pxi"

# Inlined, these would add their variables to the frame of each level of a deep value.
keep_out_of_line(<void*>read_run)
keep_out_of_line(<void*>read_id_array)
keep_out_of_line(<void*>read_key)
keep_out_of_line(<void*>watch_key)
keep_out_of_line(<void*>read_tag)
keep_out_of_line(<void*>read_named_fields)
keep_out_of_line(<void*>read_trailing)
keep_out_of_line(<void*>fill_defaults)
keep_out_of_line(<void*>build_from_values)
keep_out_of_line(<void*>run_post_init)
keep_out_of_line(<void*>find_map_tag)
keep_out_of_line(<void*>read_other_entry)
keep_out_of_line(<void*>load_op_shape)
keep_out_of_line(<void*>link_tensor)
keep_out_of_line(<void*>narrow_to_array)
keep_out_of_line(<void*>write_run)
keep_out_of_line(<void*>write_key)
keep_out_of_line(<void*>write_plain_entries)
keep_out_of_line(<void*>write_plain_fields)
keep_out_of_line(<void*>writer_for)
keep_out_of_line(<void*>write_irregular_struct)
keep_out_of_line(<void*>write_named_fields)
keep_out_of_line(<void*>write_checked)
keep_out_of_line(<void*>write_uncommon)
keep_out_of_line(<void*>write_stand_in)
