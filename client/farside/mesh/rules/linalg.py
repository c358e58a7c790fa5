"""Rules for linear algebra. A stack is split among its matrices, and a tall matrix is brought down to a small one."""

from __future__ import annotations

import math
from typing import Any

from farside.core.dtypes import float_info
from farside.mesh.alignment import by_labels, sliced
from farside.mesh.layout import overlap, runs_of
from farside.mesh.moves import fetch, replicate, resplit, settle
from farside.mesh.planner import Gathers, Task, Value, rule
from farside.mesh.rules.creation import shifted_diagonals
from farside.ops.blocks import trailing
from farside.ops.mesh.partials import QR
from farside.ops.shapes import diagonal_offset


def _by_matrix(task: Task, x: Value, *tolerance: Value) -> list[Value] | None:
    labels: list[Any] = [[*range(x.ndim - 2), None, None], *[trailing(y.ndim, x.ndim - 2) for y in tolerance]]
    made = by_labels(task, [x, *tolerance], labels, 2)
    return made and [y if y.size >= x.size else settle(y) for y in made]


@rule("""linalg.cholesky linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.inv linalg.slogdet
    backward.cofactors""")
def _square(task: Task, x: Value, /, **_: Any) -> Any:
    if made := _by_matrix(task, x):
        return made
    raise Gathers


@rule("linalg.solve", grows=True)
def _solve(task: Task, a: Value, b: Value, /) -> Any:
    ndim = task.results[0].ndim
    stack = ndim - min(b.ndim, 2)
    columns = ndim - 1 if a.axis is None or a.small or a.nbytes * len(a.specs) <= b.nbytes else None
    labels: list[Any] = [[*trailing(a.ndim - 2, stack), None, None]]
    labels.append([*trailing(b.ndim - 2, stack), None, columns] if b.ndim > 1 else [None])
    if made := by_labels(task, [a, b], labels, 2):
        return made
    raise Gathers


@rule("linalg.diagonal")
def _diagonal(task: Task, x: Value, /, *, offset: int = 0) -> Any:
    offsets = shifted_diagonals(diagonal_offset(offset, "offset", *x.shape[-2:]), x.layout, x.ndim)
    return settle(task.local([x], min(x.axis or 0, x.ndim - 2), offset=offsets)[0])


@rule("linalg.qr linalg.svd linalg.svdvals linalg.pinv linalg.matrix_rank")
def _factorise(task: Task, x: Value, /, *tolerance: Value, mode: str = "reduced", full_matrices: bool = True) -> Any:
    """Below its top square, each member's rows are replaced by their triangle. Then all factorise the short matrix.

    LAPACK's reflections do not see a rotation of those rows, so even the signs come out as they would on one device.
    """
    planner, name, count = task.planner, task.op.name.removeprefix("linalg."), math.prod(x.shape[:-2])
    wide = name != "qr" and x.shape[-2] < x.shape[-1]
    rows, columns = x.shape[-2:][:: -1 if wide else 1]
    square = mode == "complete" or (name == "svd" and full_matrices)
    short = (len(x.specs) + 1) * columns
    tall = not square and rows >= columns and (2 * short <= rows or x.nbytes <= 4 * task.policy.small_bytes + 4096)
    if (x.small or not tall or count >= len(x.specs)) and (made := _by_matrix(task, x, *tolerance)):
        return made
    if not tall:
        raise Gathers
    if x.ndim > 2:  # too few to go round
        stacks = [
            x.reshape(count, *x.shape[-2:]),
            *[y.op("broadcast_to", shape=x.shape[:-2]).reshape(count) for y in tolerance],
        ]
        each = [planner.apply(task.op, [y.op("getitem", n) for y in stacks], task.attrs) for n in range(count)]
        return [
            y.op("stack", *others).reshape(*spec.shape) for spec, y, *others in zip(task.results, *each, strict=True)
        ]
    x = x.op("permute_dims", axes=(1, 0)) if wide else x
    x = x if x.axis == 0 else resplit(x, task.policy.even(0, rows))
    with_q, below = name in ("qr", "svd", "pinv"), range(columns, rows)
    triangles, *factors = planner.step(
        QR, [fetch(x, 0, [[overlap(run, below)] for run in x.runs])], {"with_q": with_q}, 0
    )
    top = replicate(sliced(x, 0, 0, columns)).astype(triangles.dtype)
    stack = planner.local("concat", [top, replicate(triangles)], {"axis": 0}, None)
    if name in ("pinv", "matrix_rank") and not tolerance:  # The default depends on the shape.
        tolerance = (planner.constant(rows * float(float_info(stack.dtype).eps)),)
    results = task.local([stack.op("permute_dims", axes=(1, 0)) if wide else stack, *tolerance], None)
    if with_q:
        place = -1 if wide else 0
        across = wide != (name == "pinv")  # The long axis of this result is its second.
        small = results[place].op("permute_dims", axes=(1, 0)) if across else results[place]
        q = planner.local("conj", factors, {}, 0) if name == "pinv" else factors[0]
        own = [[range(columns + run.start, columns + run.stop)] for run in runs_of(triangles.layout.sizes)]
        parts = [fetch(small, 0, [[overlap(run, range(columns))] for run in x.runs])]
        parts.append(planner.local("matmul", [q, fetch(small, 0, own)], {}, 0))
        long = planner.local("concat", parts, {"axis": 0}, 0)
        results[place] = long.op("permute_dims", axes=(1, 0)) if across else long
    return results
