# Plans compiled to C structs. A Python object owns each one and all that it points to.

cdef enum:  # formats.Format
    F_NIL, F_BOOL, F_INT, F_FLOAT, F_STR, F_BIN, F_ARRAY, F_MAP, F_EXT, F_INVALID, FORMAT_COUNT

cdef enum:  # plan.Kind
    K_NIL, K_BOOL, K_INT, K_FLOAT, K_STR, K_BYTES, K_CHOICE, K_LIST, K_VAR_TUPLE, K_TUPLE, K_DICT
    K_TENSOR, K_STRUCT, K_TAGGED, K_UNION, K_ANY, K_EXT, K_FRAME, K_SET, K_CUSTOM, K_RAW
    K_DELEGATED
    K_REFINED  # any node that has a base
    KIND_COUNT

cdef enum:  # a loop of its own for a list's items
    NO_RUN, INT_RUN, STR_RUN, FLOAT_RUN, PLAIN_RUN, ROW_RUN, ANY_RUN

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
    bint holds_prompt, unordered
    bint has_wire_class
    bint takes_whole_format  # it reads any value of a format that it has, or a hook decides
    int tag_format
    Op* item
    Op* by_format[FORMAT_COUNT]
    Op** items
    Py_ssize_t item_count
    TagTable* tags
    PyObject* shape  # that of the class last met here, which its declaration keeps alive
    PyObject* node
    PyObject* owner


cdef class Compiled:
    """One plan node."""
    cdef Op op
    cdef object node, name, enum, refine
    cdef object annotation, cls  # of a SET or CUSTOM
    cdef bytes tag_field
    cdef dict declarations  # by class, for the msgspec Structs and dataclasses among `classes`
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
    op.holds_prompt, op.unordered = node.holds_prompt, node.unordered
    op.takes_whole_format = node.constraints is None and (
        op.kind <= K_BYTES or op.kind == K_CUSTOM or op.kind == K_RAW
    )
    result.refine, result.annotation, result.cls = node.refine, node.cls, hints.class_of(node.cls)
    result.declarations = {
        each.cls: each for each in node.declarations if each.maker.name in ("STRUCT", "DATACLASS")
    }
    op.has_wire_class = bool(node.declarations) and node.declarations[0].maker is plan.Maker.WIRE
    if op.kind == K_TAGGED:
        op.tags, result.variants = <TagTable*>allocate_zeroed(1, sizeof(TagTable)), []
        op.tag_format, result.tag_field = node.tag_format, (node.declarations[0].tag_field or "").encode()
    items = tuple(node.items)
    if node.base is not None:
        op.kind, items = K_REFINED, (node.base,)
    op.items = <Op**>allocate_zeroed(len(items), sizeof(Op*))
    op.item_count = len(items)
    for index, item in enumerate(items):
        child = compile_node(item, fresh)
        result.children.append(child)
        op.items[index] = &child.op
    op.item = op.items[0]
    if op.kind == K_LIST or op.kind == K_VAR_TUPLE or op.kind == K_SET:
        op.run = run_for(op.item)
    for format, member in node.by_format.items():
        child = compile_node(member, fresh)
        result.children.append(child)
        op.by_format[<int>format] = &child.op
        if child.op.kind <= K_BYTES:
            op.takes |= 1 << child.op.kind
        elif child.op.kind == K_LIST and not member.holds_prompt:
            op.takes |= TAKES_EMPTY_LIST
            if member.items[0] is plan.INT or member.items[0] is plan.ANY:
                op.takes |= TAKES_INT_LIST
    return result


cdef int run_for(Op* item) noexcept:
    if item.kind == K_INT:
        return INT_RUN
    if item.kind == K_STR:
        return STR_RUN
    if item.kind == K_ANY:
        return ANY_RUN
    if item.takes & TAKES_FLOAT:
        return FLOAT_RUN
    if item.takes & (TAKES_NIL | TAKES_BOOL):
        return PLAIN_RUN
    if item.kind == K_LIST and (item.run == INT_RUN or item.run == FLOAT_RUN):
        return ROW_RUN
    return NO_RUN


cdef Compiled ANY = compiled(plan.ANY)
cdef Compiled ANY_KEY = compiled(plan.ANY_KEY)
cdef Compiled ANY_DICT = compiled(plan.ANY_DICT)
cdef Compiled ANY_LIST = compiled(plan.ANY_LIST)
cdef Compiled RAW = compiled(plan.RAW)
cdef Compiled STR = compiled(plan.STR)
cdef Compiled INT = compiled(plan.INT)
cdef Compiled SHAPE = compiled(plan.SHAPE)
cdef Compiled TENSOR_DATA = compiled(plan.TENSOR_DATA)
cdef int TENSOR_EXT_CODE = formats.TENSOR_EXT_CODE
