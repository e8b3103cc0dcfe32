"""Follows the names in a source line back to the lines of its function that set them."""

import ast
import functools
import linecache
from collections import deque
from collections.abc import Collection, Iterator

from parity._core.program import Frame

Line = tuple[str, int]


def definitions(frame: Frame, running: Collection[Line] = ()) -> Iterator[Line]:
    """Yield them nearest first, and a mask before the rest. The search ends at lines in `running`."""
    statements = _statements(frame)
    here = [one for one in statements if one.lineno <= frame.line]
    waiting, seen = deque(here[-1:]), set(here[-1:])
    while waiting:
        user = waiting.popleft()
        for name in _names_read(user):
            setting = [one for one in statements if name in _names_set(one)]
            before = [one for one in setting if one.lineno < user.lineno][-1:]
            advances = [one for one in setting if isinstance(one, ast.AugAssign)]
            for one in (one for one in [*advances, *before] if one not in seen):
                seen.add(one)
                if (frame.file, one.lineno) not in running:
                    waiting.append(one)
                    yield frame.file, one.lineno


def _statements(frame: Frame) -> list[ast.stmt]:
    """Those of the outermost function that holds the line, in order."""
    functions = _functions("".join(linecache.getlines(frame.file)))
    holder = next((f for f in functions if f.lineno <= frame.line <= (f.end_lineno or 0)), None)
    found = [node for node in ast.walk(holder) if isinstance(node, ast.stmt)] if holder else []
    return sorted(found, key=lambda statement: statement.lineno)


@functools.lru_cache(16)
def _functions(source: str) -> list[ast.FunctionDef]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:  # a notebook's cell, or a file that was edited since
        return []


def _names_read(statement: ast.stmt) -> list[str]:
    read = getattr(statement, "value", None) or getattr(statement, "iter", None)
    targets = [statement.target] if isinstance(statement, ast.AugAssign) else []
    parts = [*filter(None, [read]), *targets, *getattr(statement, "targets", ())]
    nodes = [node for part in parts for node in ast.walk(part)]
    masks = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "mask"]
    ordered = [*(node for mask in masks for node in ast.walk(mask)), *nodes]
    is_update = bool(targets)
    return [
        node.id
        for node in ordered
        if isinstance(node, ast.Name) and (is_update or isinstance(node.ctx, ast.Load))
    ]


def _names_set(statement: ast.stmt) -> set[str]:
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    nodes = (node for target in filter(None, targets) for node in ast.walk(target))
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
