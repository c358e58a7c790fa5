"""Rules for variables. A variable keeps the layout of its first value, and each member holds its part as a variable."""

from __future__ import annotations

from typing import Any

from farside.mesh.alignment import broadcasting, follow
from farside.mesh.index import Index
from farside.mesh.planner import Task, Value, rule
from farside.mesh.rules.indexing import assign, value_of, write
from farside.ops.backward import ADD_AT
from farside.ops.indexing import ELLIPSIS, ROW
from farside.ops.table import OPS


@rule("variable.create variable.read variable.assign variable.assign_add variable.assign_sub")
def _whole(task: Task, x: Value, /, *values: Value, **_: Any) -> Any:
    return task.local([x, *follow(values, broadcasting(values, x.ndim), x.layout)], x.axis)


@rule("variable.select", grows=True)
def _select(task: Task, x: Value, /, *operands: Value, op: str, **attrs: Any) -> Any:
    x.resource = True
    return value_of(x).op(op, *operands, **attrs)


@rule("variable.update")
def _update(task: Task, x: Value, value: Value, /, *operands: Value, op: str, **attrs: Any) -> Any:
    x.resource = True
    if op == "matmul":
        value, op, attrs = value_of(x).op(op, value), "setitem", {"index": (ELLIPSIS,)}
    if "index" in attrs:
        assign(task, OPS[op], x, value, Index(x, attrs["index"], operands))
    else:
        write(x, OPS[op], follow([value], broadcasting([value], x.ndim), x.layout), attrs)
    return ()


@rule("variable.scatter_add")
def _scatter_add(task: Task, x: Value, updates: Value, indices: Value, /) -> Any:
    return _update(task, x, updates, indices, op=ADD_AT.name, index=ROW)
