"""Finding the statements in a response's other blocks that its final block depends on."""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from outrider.rewards.code_tests import DEFINITIONS, parsed

DECLARATIONS = (*DEFINITIONS, ast.Import, ast.ImportFrom)
MOST_CONTINUATIONS = 8
BUILT_IN = frozenset(dir(builtins))


class Statement(NamedTuple):
    """A top-level statement, with the global names that it binds, reads and changes in place."""

    source: str
    binds: set[str]
    reads: set[str]
    changes: set[str]
    is_definition: bool


def helpers(
    code: str, earlier: list[str], later: list[str], required: Iterable[str], setup: str
) -> str:
    """Return the source that defines what `code` or the tests use and neither it nor `setup` has.

    Each name comes from the nearest earlier block that binds it, or else from a later block's
    definitions and imports. The rest of those blocks, such as a draft or an example, is not run.
    """
    binds, reads = _global_names(code)
    settled = binds | BUILT_IN | _global_names(setup)[0]
    needed = (reads - settled) | (set(required) - binds)
    if not needed:
        return ""
    blocks = [_statements(block, DECLARATIONS) for block in reversed(later)]
    blocks += [_statements(block, (ast.stmt,)) for block in earlier]
    nearest = {
        name: number for number, block in enumerate(blocks) for s in block for name in s.binds
    }
    users: dict[tuple[int, str], list[int]] = {}
    for number, block in enumerate(blocks):
        for index, statement in enumerate(block):
            for name in statement.binds | statement.changes:
                users.setdefault((number, name), []).append(index)
    taken: set[tuple[int, int]] = set()
    while needed:
        name = needed.pop()
        settled |= {name}
        if name not in nearest:  # only a star import can still bring it
            needed |= {"*"} - settled
            continue
        numbers = range(len(blocks)) if name == "*" else [nearest[name]]
        for place in {(n, i) for n in numbers for i in users.get((n, name), ())} - taken:
            taken.add(place)
            needed |= blocks[place[0]][place[1]].reads - settled
    # A later block's definitions may use an earlier block's, so they run after them.
    order = sorted(taken, key=lambda place: (place[0] < len(later), place))
    return "\n".join(blocks[number][index].source for number, index in order)


def continued(program: str, borrowed: str, later: list[str]) -> tuple[str, list[str]]:
    """Join a program that prints nothing yet with the later blocks that use its names.

    Returns the program and the blocks that remain. `borrowed` is the source that runs before it.
    """
    remaining = []
    for block in later[:MOST_CONTINUATIONS]:
        binds, reads = _global_names(block)
        if (reads - binds) & _global_names(program)[0] and not _prints(f"{borrowed}\n{program}"):
            program = f"{program}\n{block}"
        else:
            remaining.append(block)
    return program, remaining + later[MOST_CONTINUATIONS:]


def _prints(program: str) -> bool:
    """Return whether the top-level statements, or what they reach by name, seem to print."""
    statements = _statements(program, (ast.stmt,))
    reached = [s for s in statements if not s.is_definition]
    definitions = {name: s for s in statements if s.is_definition for name in s.binds}
    for statement in reached:
        reached += [definitions.pop(name) for name in statement.reads if name in definitions]
    return any(re.search(r"\b(?:print|write|writelines)\b", s.source) for s in reached)


def _statements(block: str, kinds: tuple[type[ast.stmt], ...]) -> list[Statement]:
    tree, found = parsed(block), []
    for node in tree.body if tree else ():
        if not isinstance(node, kinds):
            continue
        try:
            source = ast.unparse(node)
        except (RecursionError, ValueError):
            source = ast.get_source_segment(block, node) or ""
        binds, reads = _global_names(source)
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            binds = {"*"}
        defines = isinstance(node, DEFINITIONS)
        changes = set() if defines else _changed_names(node)
        found.append(Statement(source, binds, reads, changes, defines))
    return found


def _changed_names(statement: ast.stmt) -> set[str]:
    """Return the names that are changed as in `name[i] = x` or `name.append(x)`."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            target = node.value.func
            if not isinstance(target, ast.Attribute):
                continue
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            target = node
        else:
            continue
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
    return names


def _global_names(source: str) -> tuple[set[str], set[str]]:
    """Return the global names that the source binds, and those that it reads."""
    with warnings.catch_warnings(action="ignore"):
        try:
            top = symtable.symtable(source, "solution.py", "exec")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return set(), set()
    binds = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    reads, tables = set(), [top]
    for table in tables:
        symbols = (s for s in table.get_symbols() if table is top or s.is_global())
        reads |= {s.get_name() for s in symbols if s.is_referenced()}
        tables += table.get_children()
    return binds, reads
