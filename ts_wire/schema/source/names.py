"""Follows names through assignments and imports. A file is parsed when a name first leads to it."""

import ast
import builtins
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import TypeAlias

from ts_wire.schema import limits
from ts_wire.schema.errors import SourceError
from ts_wire.schema.source.files import Files
from ts_wire.schema.source.scopes import Binding, Class, Expression, Import, Scope

_LIBRARIES = sys.stdlib_module_names | {"msgspec", "numpy", "torch", "typing_extensions"}
_SYNONYMS = {"typing_extensions": "typing", "collections.abc": "typing", "builtins": ""}
_AFTER_EVERY_LINE = sys.maxsize
_MOST_STEPS = 64
_TOKEN = re.compile(rb"\w+|\S")


@dataclass(frozen=True, slots=True)
class Module:
    """A module or package of the source, by its path without `.py`."""

    path: str


@dataclass(frozen=True, slots=True)
class Member:
    """An attribute that a class body assigns, such as an enum's member."""

    owner: Class
    name: str
    value: Expression


# A string is the dotted name of something outside the source. None is something unknown.
Meaning: TypeAlias = Module | Class | Member | Expression | str | None


def parse(text: bytes | str, path: str) -> ast.Module:
    """Raises SourceError if this Python cannot read the text."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except SyntaxError as error:
        version = ".".join(map(str, sys.version_info[:2]))
        reason = f"{path}:{error.lineno or 1}: not valid Python {version}: {error.msg}"
    except (ValueError, RecursionError, MemoryError) as error:
        reason = f"{path}: cannot be parsed: {error or 'it nests too deeply'}"
    raise SourceError(reason if reason.isprintable() else ascii(reason))


class Names:
    """The modules of one source.

    Attributes:
        unparsed: Why each imported file that could not be parsed could not.
    """

    def __init__(self, files: Files) -> None:
        self.unparsed: dict[str, str] = {}
        self._name = files.name
        self._contents = files.contents
        self._admitted: set[str] = set()
        self._tokens = 0
        self._scopes: dict[str, Scope] = {}
        self._exports: dict[tuple[str, str], Meaning] = {}
        self._steps = 0
        self._modules: set[str] = set()
        for path in files.contents:
            module = path.removesuffix(".py")
            while module and module not in self._modules:
                self._modules.add(module)
                module = module.rpartition("/")[0]
        # Any folder that is not inside a package may be on the import path.
        self._top_level: dict[str, list[str]] = defaultdict(list)
        for module in sorted(self._modules):
            folder, _, name = module.rpartition("/")
            if f"{folder}/__init__.py" not in files.contents:
                self._top_level[name].append(module)

    def admit(self, paths: Iterable[str]) -> None:
        """Count files that are going to be parsed. Raises SourceError if they are past a limit."""
        for path in paths:
            if path in self._admitted:
                continue
            tokens = islice(_TOKEN.finditer(self._contents[path]), limits.MAX_MODULE_TOKENS + 1)
            count = sum(1 for _ in tokens)
            if count > limits.MAX_MODULE_TOKENS:
                raise SourceError(
                    f"{self._name}: {path!r} is longer than the limit of "
                    f"{limits.MAX_MODULE_TOKENS:,} words and signs"
                )
            if self._tokens + count > limits.MAX_PARSED_TOKENS:
                raise SourceError(
                    f"{self._name}: with {path!r}, the files to parse are longer than the limit of "
                    f"{limits.MAX_PARSED_TOKENS:,} words and signs; export a part of the source"
                )
            self._tokens += count
            self._admitted.add(path)

    def scope(self, path: str) -> Scope:
        if path not in self._scopes:
            self.admit([path])
            self._scopes[path] = Scope(path, parse(self._contents[path], path).body)
        return self._scopes[path]

    def resolve(self, expression: Expression) -> Meaning:
        """Return what a name or dotted name stands for. Any other expression stands for itself."""
        if self._steps > _MOST_STEPS:  # aliases that lead in a circle
            return None
        self._steps += 1
        try:
            match expression.node:
                case ast.Name(id=name):
                    return self._look_up(name, expression.scope, expression.line)
                case ast.Attribute(value=value, attr=name):
                    return self._attribute(self.resolve(expression.with_node(value)), name)
            return expression
        finally:
            self._steps -= 1

    def in_module(self, scope: Scope, name: str) -> Meaning:
        """Return what a name stands for once a module has run."""
        key = scope.path, name
        if key not in self._exports:
            self._exports[key] = None  # modules that import it from each other
            self._exports[key] = self._in_scope(name, scope, _AFTER_EVERY_LINE)
        return self._exports[key]

    def in_file(self, path: str, name: str) -> Meaning:
        """As `in_module`, but a file that cannot be parsed is only noted."""
        if path in self._contents and path not in self.unparsed:
            try:
                return self.in_module(self.scope(path), name)
            except SourceError as error:
                self.unparsed[path] = str(error)
        return None

    def _look_up(self, name: str, scope: Scope, line: int) -> Meaning:
        if scope.parent is not None and scope.binding(name, line) is None:
            return self._look_up(name, scope.parent, line)
        return self._in_scope(name, scope, line) or (name if hasattr(builtins, name) else None)

    def _in_scope(self, name: str, scope: Scope, line: int) -> Meaning:
        binding = scope.binding(name, line)
        if binding is not None:
            return self._follow(binding, scope)
        for star in reversed(scope.star_imports):
            module = self._module(star, scope.path)
            if isinstance(module, str) and not _is_known_export(module, name):
                continue
            if found := self._attribute(module, name):
                return found
        return None

    def _follow(self, binding: Binding, scope: Scope) -> Meaning:
        if isinstance(binding, Import):
            module = self._module(binding, scope.path)
            if binding.binds_top and isinstance(module, Module):
                return Module(module.path.rsplit("/", binding.module.count("."))[0])
            if binding.binds_top:
                return self._module(Import(binding.module.partition(".")[0]), scope.path)
            return module if binding.name is None else self._attribute(module, binding.name)
        return binding if isinstance(binding, Class) else self.resolve(binding)

    def _attribute(self, owner: Meaning, name: str) -> Meaning:
        if isinstance(owner, str):
            return f"{_SYNONYMS.get(owner, owner)}.{name}".lstrip(".")
        if isinstance(owner, Class):
            binding = owner.scope.binding(name, _AFTER_EVERY_LINE)
            if isinstance(binding, Expression):
                return Member(owner, name, binding)
            return None if binding is None else self._follow(binding, owner.scope)
        if isinstance(owner, Member) and name == "value":
            return owner
        if not isinstance(owner, Module):
            return None
        found = None
        for path in f"{owner.path}/__init__.py", f"{owner.path}.py":
            found = found or self.in_file(path, name)
        submodule = f"{owner.path}/{name}".lstrip("/")
        return found or (Module(submodule) if submodule in self._modules else None)

    def _module(self, imported: Import, importer: str) -> Module | str | None:
        parts = imported.module.split(".") if imported.module else []
        if imported.level:
            return Module("/".join([*importer.split("/")[: -imported.level], *parts]))
        # Of ts_wire only the messages are read. The rest is known by name, as a library is.
        if parts[0] in _LIBRARIES or (
            parts[0] == "ts_wire" and parts[1:2] not in ([], ["messages"])
        ):
            return imported.module
        candidates = ["/".join([top, *parts[1:]]) for top in self._top_level.get(parts[0], [])]
        root = importer.partition("/")[0]
        if not candidates and parts[1:]:  # a copy of the package under another name
            candidates = ["/".join([root, *parts[1:]])]
        found = [path for path in candidates if path in self._modules]
        if not found:
            return imported.module
        return Module(max(found, key=lambda path: self._fit(path, importer)))

    def _fit(self, module: str, importer: str) -> tuple[bool, int]:
        """A module with a file beats a bare folder, and then the nearer one wins."""
        has_file = any(module + end in self._contents for end in (".py", "/__init__.py"))
        steps = zip(module.split("/"), importer.split("/"), strict=False)
        return has_file, len(list(takewhile(lambda pair: pair[0] == pair[1], steps)))


def _is_known_export(module: str, name: str) -> bool:
    """Return whether `from module import *` binds `name`, for the libraries that matter here."""
    if module == "msgspec":
        return name in ("Struct", "field", "Meta", "Raw", "UNSET", "UnsetType")
    library = sys.modules.get(_SYNONYMS.get(module) or module)
    return module in ("typing", "typing_extensions", "enum") and hasattr(library, name)
