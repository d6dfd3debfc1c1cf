# The classes that have fields, compiled: where each field lies, and how an instance is built.

cdef enum:
    FLAT_HEAD_CAPACITY = 64
    NO_OFFSET = -1

cdef struct Slot:
    Op* op
    int takes  # op's, one load nearer
    int name_size
    Py_ssize_t offset
    PyObject* default  # NULL if the field is required or has a factory
    PyObject* factory
    PyObject* name
    PyObject* attribute  # interned
    const uint8_t* name_bytes
    PyObject* packed_name


cdef class Shape:
    """One struct class.

    A direct one keeps its fields in slots, which are read and written by offset. For any other,
    the offsets are those of a list that is filled from, or turned into, an instance.
    """
    cdef object struct, cls, tag, post_init
    cdef object unset  # msgspec's UNSET, which a map leaves out
    cdef bytes tag_bytes, tag_field
    cdef bytes packed_tag  # what follows the header: the tag, and in a map its key before it
    cdef tuple fields
    cdef list children
    cdef bint is_direct, is_map, is_tagged, is_tracked, as_msgspec
    cdef bint is_wire, is_msgspec_struct, is_dataclass, is_typed_dict
    cdef bint omits_defaults, skips_missing, forbids_unknown
    cdef bint reads_dict  # a dataclass whose fields are taken from its `__dict__`
    cdef Slot* slots
    cdef uint8_t flat_head[FLAT_HEAD_CAPACITY]  # the array's header and the tag
    cdef Py_ssize_t flat_head_size  # 0 unless every field can hold a plain scalar
    cdef list offsets
    cdef Py_ssize_t count, required_count, most_entries
    cdef Py_ssize_t unknown_offset  # NO_OFFSET in a direct instance that has no such slot
    cdef unsigned int version  # of the class, when its constructor was last found to be plain

    def __dealloc__(self):
        PyMem_Free(self.slots)


cdef Shape compile_struct(struct):
    cdef Shape shape = Shape.__new__(Shape)
    declaration, cls = struct.declaration, struct.cls
    shape.struct, shape.cls, shape.tag, shape.fields = struct, cls, struct.tag, struct.fields
    shape.is_wire = declaration.maker is plan.Maker.WIRE
    shape.is_msgspec_struct = declaration.maker is plan.Maker.STRUCT
    shape.is_dataclass = declaration.maker is plan.Maker.DATACLASS
    shape.is_typed_dict = declaration.maker is plan.Maker.TYPED_DICT
    shape.is_tracked, shape.as_msgspec = PyType_IS_GC(<PyTypeObject*>cls), declaration.style.as_msgspec
    shape.omits_defaults, shape.forbids_unknown = declaration.omits_defaults, declaration.forbids_unknown
    shape.skips_missing, shape.most_entries = structs.skips_missing(declaration), structs.most_entries(struct)
    shape.post_init, shape.unset = structs.post_init_of(cls), loaded_from_msgspec("UNSET", object())
    tag, tag_field = declaration.wire_tag, declaration.tag_field
    shape.is_map, shape.is_tagged = struct.layout == "map", tag is not None
    shape.packed_tag = b"".join([structs.packed(each) for each in (tag_field, tag) if each is not None])
    shape.tag_bytes = structs.packed(tag) if type(tag) is int else struct.tag.encode()
    shape.tag_field = (tag_field or "").encode()
    shape.count = len(shape.fields)
    shape.reads_dict = shape.skips_missing and cls.__dictoffset__ != 0 and all(
        [structs.lies_in_dict(cls, field.attribute) for field in shape.fields]
    )
    shape.required_count = sum([field.required for field in shape.fields])
    offsets = slot_offsets(shape)
    shape.is_direct = min(offsets, default=0) >= 0 and structs.can_build_in_place(struct)
    if not shape.is_direct:
        offsets = [index * sizeof(PyObject*) for index in range(shape.count + 1)]
    shape.offsets = offsets
    shape.unknown_offset = offsets[-1] if len(offsets) > shape.count else NO_OFFSET
    compile_slots(shape)
    if shape.is_direct and not shape.is_map and shape.count < 15:
        head = bytes([0x90 + shape.is_tagged + shape.count]) + shape.packed_tag
        takes_scalars = [shape.slots[i].takes & (TAKES_EMPTY_LIST - 1) for i in range(shape.count)]
        if len(head) <= FLAT_HEAD_CAPACITY and all(takes_scalars):
            shape.flat_head_size = len(head)
            memcpy(shape.flat_head, <char*>head, len(head))
    return shape


cdef int compile_slots(Shape shape) except -1:
    cdef Compiled child
    cdef Py_ssize_t index
    cdef bytes name_bytes
    shape.slots, shape.children = <Slot*>allocate_zeroed(shape.count, sizeof(Slot)), []
    for index, field in enumerate(shape.fields):
        child = compiled(field.node)
        name, attribute = sys.intern(str(field.name)), sys.intern(str(field.attribute))
        name_bytes, packed_name = name.encode(), structs.packed(name)
        default, factory = field.default, field.default_factory
        shape.children += [child, name, attribute, name_bytes, packed_name, default, factory]
        shape.slots[index] = Slot(
            op=&child.op,
            takes=child.op.takes,
            name_size=len(name_bytes),
            offset=shape.offsets[index],
            default=NULL,
            factory=<PyObject*>factory,
            name=<PyObject*>name,
            attribute=<PyObject*>attribute,
            name_bytes=name_bytes,
            packed_name=<PyObject*>packed_name,
        )
        if default is not MISSING:
            shape.slots[index].default = <PyObject*>default
    return 0


cdef list slot_offsets(Shape shape):
    attributes = [field.attribute for field in shape.fields] + [plan.UNKNOWN_FIELDS] * shape.is_wire
    return [slot_offset(getattr(shape.cls, name, None), shape.cls) for name in attributes]


cdef Shape declared_shape(declaration):
    cls = declaration.cls
    if declaration.maker is plan.Maker.WIRE:
        return shape_of(<PyObject*>cls)
    if declaration.native is None:
        shape = compile_struct(struct_of(declaration))
        if declaration.native is None:  # another thread's may be in use by now
            declaration.native = shape
    return <Shape?>declaration.native


cdef class ClassEntry:
    """What the methods of one Wire class start from."""
    cdef object cls
    cdef Compiled root
    cdef Shape shape  # None until an instance is read or written
    cdef object decode, decode_frames  # bound once, since binding costs as much as a small message


cdef enum:
    CLASS_BITS = 10

# Finds a class's entry without an attribute lookup. It owns what it holds.
cdef PyObject* class_entries[1 << CLASS_BITS]


cdef inline size_t class_place(PyObject* cls) noexcept:
    return (<uint64_t><uintptr_t>cls * 0x9E3779B97F4A7C15ULL) >> (64 - CLASS_BITS)


cdef inline PyObject* cached_entry(PyObject* cls) noexcept:
    """Return the borrowed ClassEntry, or NULL."""
    cdef PyObject* entry = class_entries[class_place(cls)]
    return entry if likely(entry != NULL and <PyObject*>(<ClassEntry>entry).cls == cls) else NULL


cdef inline ClassEntry entry_of(PyObject* cls):
    cdef PyObject* entry = cached_entry(cls)
    return <ClassEntry>entry if likely(entry != NULL) else load_entry(<object>cls)


cdef ClassEntry load_entry(cls):
    cdef ClassEntry entry
    cdef size_t place = class_place(<PyObject*>cls)
    declaration = declaration_of(cls)
    if declaration is None or declaration.cls is not cls:
        raise DeclarationError(f"{cls!r} was not set up as a Wire class")
    if declaration.native is None:
        entry = ClassEntry.__new__(ClassEntry)
        entry.cls, entry.root = declaration.cls, compiled(declaration.node)
        bind_class_methods(entry)
        declaration.native = entry
    entry = declaration.native
    cdef PyObject* evicted = class_entries[place]
    class_entries[place] = owned(entry)
    release_if_set(evicted)
    return entry


cdef inline Shape shape_of(PyObject* cls):
    cdef ClassEntry entry = entry_of(cls)
    if unlikely(entry.shape is None):
        load_shape(entry)
    return entry.shape


cdef int load_shape(ClassEntry entry) except -1:
    cdef Shape shape = compile_struct(struct_of(entry.cls.__wire__))
    if entry.shape is None:  # another thread's may be in use by now
        entry.shape = shape
        speed_up_constructor(shape)
    return 0
