"""What the statements of a module, or of a class body, bind to names."""

import ast
import bisect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Import:
    """`from MODULE import NAME` with `level` leading dots, or `import MODULE` if it has no name.

    Attributes:
        binds_top: It is `import a.b` with no alias, which binds `a`.
    """

    module: str
    name: str | None = None
    level: int = 0
    binds_top: bool = False


@dataclass(frozen=True, slots=True)
class Expression:
    """An expression, and where its names are looked up."""

    node: ast.expr
    scope: "Scope"
    line: int

    def with_node(self, node: ast.expr) -> "Expression":
        return Expression(node, self.scope, self.line)

    def __str__(self) -> str:
        return ast.unparse(self.node)


class Scope:
    """The names of a module, or of a class body if it has a parent."""

    def __init__(self, path: str, body: list[ast.stmt], parent: "Scope | None" = None) -> None:
        self.path = path
        self.parent = parent
        self.classes: list[Class] = []
        self.star_imports: list[Import] = []
        self._hidden: list[ast.ClassDef] = []
        self._unconditional = {each for each in body if isinstance(each, ast.ClassDef)}
        self._bindings: dict[str, list[tuple[int, Binding]]] = {}
        for statement, is_fallback in statements(body):
            for name, binding in self._bound_by(statement):
                if not (is_fallback and name in self._bindings):
                    line = statement.end_lineno or statement.lineno
                    self._bindings.setdefault(name, []).append((line, binding))

    def binding(self, name: str, line: int) -> "Binding | None":
        """Return the last binding above `line`, or for a forward reference the last of all."""
        bindings = self._bindings.get(name)
        if bindings is None:
            return None
        return bindings[bisect.bisect_left(bindings, line, key=lambda each: each[0]) - 1][1]

    def hidden_classes(self) -> Iterator["Class"]:
        """Yield the classes in functions, loops and matches, which only running them would make."""
        yield from (Class(node, self) for node in list(self._hidden))
        for cls in self.classes:
            yield from cls.scope.hidden_classes()

    def _bound_by(self, statement: ast.stmt) -> Iterator[tuple[str, "Binding"]]:
        match statement:
            case ast.Import(names=names):
                for alias in names:
                    top = alias.name.partition(".")[0]
                    yield alias.asname or top, Import(alias.name, binds_top=not alias.asname)
            case ast.ImportFrom(module=module, names=names, level=level):
                for alias in names:
                    imported = Import(module or "", alias.name, level)
                    if alias.name == "*":
                        self.star_imports.append(imported)
                    else:
                        yield alias.asname or alias.name, imported
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._hidden += _classes_in(statement)
                # Most of a file is function bodies, which the collector would scan again and again.
                statement.body.clear()
            case ast.For() | ast.While() | ast.Match():
                self._hidden += _classes_in(statement)
            case ast.ClassDef(name=name):
                self.classes.append(Class(statement, self, statement not in self._unconditional))
                yield name, self.classes[-1]
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    if isinstance(target, ast.Name):
                        yield target.id, Expression(value, self, statement.lineno)
            # In a class body this would be a field, which hides no type of the same name.
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                if self.parent is None or "ClassVar" in ast.dump(statement.annotation):
                    yield name, Expression(value, self, statement.lineno)
        if sys.version_info >= (3, 12) and isinstance(statement, ast.TypeAlias):
            yield statement.name.id, Expression(statement.value, self, sys.maxsize)


class Class:
    """A class statement.

    Attributes:
        outer: The scope that holds it, where its bases are looked up.
        owner: The class that it is nested in, once that one's body has been read.
        is_conditional: It stands in a block, such as an `if`.
    """

    def __init__(self, node: ast.ClassDef, outer: Scope, is_conditional: bool = False) -> None:
        self.node = node
        self.is_conditional = is_conditional
        self.outer = outer
        self.name = node.name
        self.scope = Scope(outer.path, node.body, outer)
        self.owner: Class | None = None
        for nested in self.scope.classes:
            nested.owner = self

    @property
    def qualified_name(self) -> str:
        return self.name if self.owner is None else f"{self.owner.qualified_name}.{self.name}"

    @property
    def is_final(self) -> bool:
        """Whether no later class takes its name."""
        last = self.outer.binding(self.name, 0)
        return last is self or not isinstance(last, Class)

    @property
    def place(self) -> str:
        return f"{self.outer.path}:{self.node.lineno}"

    def in_header(self, node: ast.expr) -> Expression:
        return Expression(node, self.outer, self.node.lineno)

    def in_body(self, node: ast.expr) -> Expression:
        return Expression(node, self.scope, node.lineno)

    def with_nested(self) -> Iterator["Class"]:
        yield self
        for nested in self.scope.classes:
            yield from nested.with_nested()


Binding: TypeAlias = Import | Expression | Class


def _classes_in(block: ast.AST) -> Iterator[ast.ClassDef]:
    """Like `ast.walk`, but far quicker, since it passes over every expression."""
    for part in "body", "orelse", "finalbody", "handlers", "cases":
        for inner in getattr(block, part, ()):
            if isinstance(inner, ast.ClassDef):
                yield inner
            elif hasattr(inner, "body") or hasattr(inner, "cases"):
                yield from _classes_in(inner)


def statements(body: list[ast.stmt], is_fallback: bool = False) -> Iterator[tuple[ast.stmt, bool]]:
    """Yield the statements of a body and its blocks, and whether each is only a fallback.

    A fallback runs on an error, or stands in at run time for what a type checker sees.
    """
    for statement in body:
        match statement:
            case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                yield from statements(statement.body, is_fallback)
                yield from statements(statement.orelse, True)
            case ast.If():
                yield from statements(statement.body + statement.orelse, is_fallback)
            case ast.With():
                yield from statements(statement.body, is_fallback)
            case ast.Try():
                yield from statements(statement.body, is_fallback)
                for handler in statement.handlers:
                    yield from statements(handler.body, True)
                yield from statements(statement.orelse + statement.finalbody, is_fallback)
            case _:
                yield statement, is_fallback
