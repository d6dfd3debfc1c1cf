"""Draws a sample of mutmut's mutants, and puts one into the running process."""

import __future__

import ast
import difflib
import importlib
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import libcst as cst
from mutmut.mutation.file_mutation import Mutation, create_mutations


class Mutant(NamedTuple):
    """One changed function.

    Attributes:
        lines: Those of the changed statement. A test that runs none of them cannot catch it.
        names: The function's name, after its class's if it is a method.
        source: The changed function, in a class of that name if it is a method.
        change: The lines that differ.
    """

    path: Path
    lines: range
    names: tuple[str, ...]
    source: str
    change: str

    def apply(self) -> None:
        """Swap the function's code, so that whoever has imported it already runs the mutant too."""
        module = importlib.import_module(".".join(self.path.with_suffix("").parts))
        made: dict[str, Any] = {}
        lazy_annotations = __future__.annotations.compiler_flag
        exec(compile(self.source, self.path, "exec", lazy_annotations), vars(module), made)
        original, changed = (_function(scope, self.names) for scope in (vars(module), made))
        for name in "__code__", "__defaults__", "__kwdefaults__":
            setattr(original, name, getattr(changed, name))


def _function(scope: dict[str, Any], names: Sequence[str]) -> Any:
    found = vars(scope[names[0]])[names[1]] if names[1:] else scope[names[0]]
    return getattr(found, "__func__", found)


def sample(folders: Sequence[Path], count: int, seed: int) -> tuple[list[Mutant], int]:
    """Return mutants drawn evenly from all that the folders have, and how many those are."""
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    every = [(path, *each) for path in paths for each in _mutations(path)]
    drawn = random.Random(seed).sample(every, min(count, len(every)))
    mutants = sorted((_mutant(*each) for each in drawn), key=lambda m: (m.path, m.lines.start))
    return mutants, len(every)


def _mutations(path: Path) -> Iterator[tuple[cst.ClassDef | None, cst.FunctionDef, Mutation]]:
    module, mutations, _, _ = create_mutations(str(path), path.read_text("utf-8"))
    classes = (node for node in module.body if isinstance(node, cst.ClassDef))
    owners: dict[cst.CSTNode, cst.ClassDef] = {
        method: cls for cls in classes for method in cls.body.body
    }
    for mutation in mutations:
        # As in mutmut's own runs, what stands outside a function is not changed.
        if isinstance(function := mutation.contained_by_top_level_function, cst.FunctionDef):
            yield owners.get(function), function, mutation


def _mutant(
    path: Path, owner: cst.ClassDef | None, function: cst.FunctionDef, mutation: Mutation
) -> Mutant:
    def source_of(node: Any) -> str:
        statement = cst.ClassDef(owner.name, cst.IndentedBlock([node])) if owner else node
        return cst.Module([statement]).code

    source = source_of(function.deep_replace(mutation.original_node, mutation.mutated_node))
    diff = difflib.unified_diff(source_of(function).splitlines(), source.splitlines(), n=0)
    change = "\n".join(f"{line[0]} {line[1:].strip()}" for line in [*diff][3:] if line[0] != "@")
    names = tuple(node.name.value for node in (owner, function) if node)
    assert mutation.source_span is not None
    return Mutant(path, _statement_at(path, mutation.source_span.start_line), names, source, change)


def _statement_at(path: Path, line: int) -> range:
    """Return the lines of the innermost statement that has this line."""
    nodes = ast.walk(ast.parse(path.read_bytes()))
    spans = (range(n.lineno, (n.end_lineno or 0) + 1) for n in nodes if isinstance(n, ast.stmt))
    return min((span for span in spans if line in span), key=len)
