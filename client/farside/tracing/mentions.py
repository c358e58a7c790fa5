"""What each line of a function names: its variables, and the attributes and entries that it takes from them."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

LOCAL, GLOBAL, CONSTANT, ATTRIBUTE, ENTRY = range(5)


class Mention(NamedTuple):
    """An expression such as `self.rates[stage]`."""

    kind: int
    key: Any  # a name, a constant's value, or the mention between the brackets
    owner: Any = None  # the mention before the dot or the brackets

    def __str__(self) -> str:
        if self.owner is None:
            return repr(self.key) if self.kind == CONSTANT else str(self.key)
        return f"{self.owner}.{self.key}" if self.kind == ATTRIBUTE else f"{self.owner}[{self.key}]"


@functools.lru_cache(maxsize=1024)
def mentions(code: CodeType) -> dict[int | None, list[tuple[Mention, bool]]]:
    """For each line, the longest such expressions in it, and whether each is stored to rather than read."""
    found: dict[int | None, list[tuple[Mention, bool]]] = {}
    stack: list[tuple[Mention, int | None]] = []  # the top of Python's own, as far as it holds mentions

    def flush(stored: Mention | None = None, line: int | None = None) -> None:
        for mention, where in stack:
            if mention.kind != CONSTANT:
                found.setdefault(where, []).append((mention, False))
        stack.clear()
        if stored is not None:
            found.setdefault(line, []).append((stored, True))

    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        line = instruction.positions.lineno if instruction.positions else None
        if instruction.is_jump_target:
            flush()
        taken = None
        if "LOAD_FAST" in name or name == "LOAD_DEREF":  # Some instructions have two variables.
            names = argument[name.startswith("STORE") :] if isinstance(argument, tuple) else [argument]
            stack += [(Mention(LOCAL, variable), line) for variable in names]
        elif name in ("LOAD_GLOBAL", "STORE_GLOBAL", "STORE_DEREF"):
            taken = Mention(LOCAL if name == "STORE_DEREF" else GLOBAL, argument)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            taken = Mention(CONSTANT, argument)
            if stack and stack[-1][0][:2] == (ATTRIBUTE, "get"):
                taken = Mention(ENTRY, taken, stack.pop()[0].owner)
        elif stack and name in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
            taken = Mention(ATTRIBUTE, argument, stack.pop()[0])
        elif stack and name in ("GET_ITER", "DICT_MERGE"):
            stack.append((Mention(ATTRIBUTE, "__iter__", stack.pop()[0]), line))
            flush()
        elif stack[1:] and (name.endswith("_SUBSCR") or (name, instruction.argrepr) == ("BINARY_OP", "[]")):
            taken = Mention(ENTRY, stack.pop()[0], stack.pop()[0])
        elif name not in ("COPY", "EXTENDED_ARG"):  # `a.b += 1` copies `a`, and then reads as `a.b` does.
            flush()
        if taken is not None and name.startswith(("LOAD", "BINARY")):
            stack.append((taken, line))
        elif taken is not None:
            flush(taken, line)
    return found
