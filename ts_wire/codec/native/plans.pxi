# Plans compiled to C structs. A Python object owns each one and all that it points to.

cdef enum:  # formats.Format
    F_NIL, F_BOOL, F_INT, F_FLOAT, F_STR, F_BIN, F_ARRAY, F_MAP, F_EXT, F_INVALID, FORMAT_COUNT

cdef enum:  # plan.Kind
    K_NIL, K_BOOL, K_INT, K_FLOAT, K_STR, K_BYTES, K_CHOICE, K_LIST, K_VAR_TUPLE, K_TUPLE, K_DICT
    K_TENSOR, K_STRUCT, K_TAGGED, K_UNION, K_ANY, K_EXT, K_FRAME

cdef enum:  # a loop of its own for a list's items
    NO_RUN, INT_RUN, STR_RUN, FLOAT_RUN, PLAIN_RUN, ROW_RUN

cdef enum:
    TAG_PLACES = 256

cdef struct KnownTag:
    PyObject* shape
    const uint8_t* text
    Py_ssize_t size

cdef struct TagTable:  # the variants met so far: open addressing, at most half full
    uint64_t generation
    KnownTag places[TAG_PLACES]

cdef struct Op:
    int kind
    int takes
    int run
    bint holds_prompt
    Op* item
    Op* by_format[FORMAT_COUNT]
    Op** items
    Py_ssize_t item_count
    TagTable* tags
    PyObject* node
    PyObject* owner


cdef class Compiled:
    """One plan node."""
    cdef Op op
    cdef object node, name, enum
    cdef list children
    cdef dict choices
    cdef tuple classes
    cdef list variants  # the Shapes that op.tags points to

    def __dealloc__(self):
        PyMem_Free(self.op.items)
        PyMem_Free(self.op.tags)


cdef inline Compiled compiled(node):
    cdef dict fresh
    if node.native is None:
        fresh = {}
        compile_node(node, fresh)
        # Only complete graphs are published, so no other thread meets a half-built one.
        for each, result in fresh.items():
            if each.native is None:
                each.native = result
    return <Compiled?>node.native


cdef Compiled compile_node(node, dict fresh):
    cdef Compiled result, child
    cdef Py_ssize_t index
    if node.native is not None:
        return node.native
    if node in fresh:
        return fresh[node]
    result = fresh[node] = Compiled.__new__(Compiled)
    result.node, result.name, result.enum = node, node.name, node.enum
    result.choices = dict(node.choices)
    result.classes = tuple([declaration.cls for declaration in node.declarations])
    result.children = []
    cdef Op* op = &result.op
    op.kind, op.node, op.owner = node.kind, <PyObject*>node, <PyObject*>result
    op.holds_prompt = node.holds_prompt
    if op.kind == K_TAGGED:
        op.tags, result.variants = <TagTable*>allocate_zeroed(1, sizeof(TagTable)), []
    items = tuple(node.items)
    op.items = <Op**>allocate_zeroed(len(items), sizeof(Op*))
    op.item_count = len(items)
    for index, item in enumerate(items):
        child = compile_node(item, fresh)
        result.children.append(child)
        op.items[index] = &child.op
    op.item = op.items[0]
    for format, member in node.by_format.items():
        child = compile_node(member, fresh)
        result.children.append(child)
        op.by_format[<int>format] = &child.op
        if child.op.kind <= K_BYTES:
            op.takes |= 1 << child.op.kind
    if op.kind == K_LIST or op.kind == K_VAR_TUPLE:
        op.run = run_for(op.item)
    return result


cdef int run_for(Op* item) noexcept:
    if item.kind == K_INT:
        return INT_RUN
    if item.kind == K_STR:
        return STR_RUN
    if item.takes & TAKES_FLOAT and item.kind != K_ANY:
        return FLOAT_RUN
    if item.takes & (TAKES_NIL | TAKES_BOOL):
        return PLAIN_RUN
    if item.kind == K_LIST and (item.run == INT_RUN or item.run == FLOAT_RUN):
        return ROW_RUN
    return NO_RUN


cdef enum:
    FLAT_HEAD_CAPACITY = 64

cdef struct Slot:
    Op* op
    int takes  # op's, one load nearer
    Py_ssize_t offset
    PyObject* name
    PyObject* attribute  # interned
    PyObject* default  # NULL if the field is required or has a factory
    PyObject* factory


cdef class Shape:
    """One struct class.

    A direct one keeps its fields in slots, which are read and written by offset. For any other,
    the offsets are those of a list that Python fills from, or turns into, an instance.
    """
    cdef object struct, cls, tag
    cdef bytes tag_bytes, packed_tag
    cdef tuple fields, packed_names
    cdef dict positions
    cdef list children
    cdef bint is_direct, is_map, is_tagged
    cdef Slot* slots
    cdef uint8_t flat_head[FLAT_HEAD_CAPACITY]  # the array's header and the tag
    cdef Py_ssize_t flat_head_size  # 0 unless every field can hold a plain scalar
    cdef list offsets
    cdef Py_ssize_t count, required_count, unknown_offset
    cdef unsigned int version  # of the class, when its constructor was last found to be plain

    def __dealloc__(self):
        PyMem_Free(self.slots)


cdef Shape compile_struct(struct):
    cdef Shape shape = Shape.__new__(Shape)
    cdef Compiled child
    cdef Py_ssize_t index
    shape.struct, shape.cls, shape.tag = struct, struct.cls, struct.tag
    shape.fields, shape.positions = struct.fields, dict(struct.positions)
    shape.is_map, shape.is_tagged = struct.layout == "map", struct.layout == "tagged"
    shape.tag_bytes = struct.tag.encode()
    shape.packed_tag = structs.packed(struct.tag) if shape.is_tagged else b""
    shape.packed_names = tuple([structs.packed(field.name) for field in shape.fields])
    shape.count = len(shape.fields)
    shape.slots = <Slot*>allocate_zeroed(shape.count, sizeof(Slot))
    shape.children = []
    shape.required_count = sum([field.required for field in shape.fields])
    offsets = slot_offsets(shape)
    shape.is_direct = min(offsets) >= 0 and structs.only_stores_fields(shape.cls)
    if not shape.is_direct:
        offsets = [index * sizeof(PyObject*) for index in range(len(offsets))]
    shape.offsets, shape.unknown_offset = offsets, offsets[-1]
    for index, field in enumerate(shape.fields):
        child = compiled(field.node)
        name, attribute = field.name, sys.intern(field.attribute)
        default, factory = field.default, field.default_factory
        shape.children += [child, name, attribute, default, factory]
        shape.slots[index] = Slot(
            op=&child.op,
            takes=child.op.takes,
            offset=offsets[index],
            name=<PyObject*>name,
            attribute=<PyObject*>attribute,
            default=NULL,
            factory=<PyObject*>factory,
        )
        if default is not MISSING:
            shape.slots[index].default = <PyObject*>default
    if shape.is_direct and not shape.is_map and shape.count < 15:
        head = bytes([0x90 + shape.is_tagged + shape.count]) + shape.packed_tag
        if len(head) <= FLAT_HEAD_CAPACITY and all([shape.slots[i].takes for i in range(shape.count)]):
            shape.flat_head_size = len(head)
            memcpy(shape.flat_head, <char*>head, len(head))
    return shape


cdef list slot_offsets(Shape shape):
    attributes = [field.attribute for field in shape.fields] + [plan.UNKNOWN_FIELDS]
    return [slot_offset(getattr(shape.cls, name, None), shape.cls) for name in attributes]


cdef class ClassEntry:
    """What the methods of one class start from."""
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


cdef Compiled ANY = compiled(plan.ANY)
cdef Compiled ANY_KEY = compiled(plan.ANY_KEY)
cdef Compiled ANY_DICT = compiled(plan.ANY_DICT)
cdef Compiled STR = compiled(plan.STR)
cdef Compiled INT = compiled(plan.INT)
cdef Compiled SHAPE = compiled(plan.SHAPE)
cdef Compiled TENSOR_DATA = compiled(plan.TENSOR_DATA)
cdef int TENSOR_EXT_CODE = formats.TENSOR_EXT_CODE
