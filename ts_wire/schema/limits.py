"""Bounds on what a description may hold."""

MAX_FILE_BYTES = 8 << 20
MAX_JSON_DEPTH = 96
MAX_STRUCTS = 5_000
# Fields of a struct, members of an enum, values of a literal, and parts of one field's type.
MAX_ITEMS = 1_000
MAX_TYPE_DEPTH = 32
MAX_NAME_CHARACTERS = 256
# A short array makes a copy of each default, so a large one would multiply the input.
MAX_DEFAULT_BYTES = 4_096

MAX_SOURCE_FILES = 200_000
MAX_SOURCE_FILE_BYTES = 16 << 20
MAX_SOURCE_BYTES = 256 << 20
# A compressed tar file is unpacked from end to end, whatever its members are.
MAX_TAR_BYTES = 2 << 30
# Classes, the words of their headers, and aliases.
MAX_SURVEYED_NAMES = 500_000
# A syntax tree takes hundreds of bytes for each word or sign of its text.
MAX_MODULE_TOKENS = 500_000
MAX_PARSED_TOKENS = 5_000_000
