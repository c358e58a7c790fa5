"""Ops that have not run yet, as a graph whose leaves are arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, HALF, INTEGRAL, Array
from farside.core.tensor_spec import TensorSpec
from farside.ops.folds import LARGE_BYTES, WIDEST_ROW, Fold, fold_of, in_row_order
from farside.ops.indexing import checked_key
from farside.ops.mesh.moves import PATCHED
from farside.ops.products import PANEL_ROWS, long_axis, suits_blas
from farside.ops.shapes import elements, many_axes
from farside.ops.table import OPS, Attrs, Kernel, Op

SHARED_BYTES = 4 << 20  # One op on less is done sooner than another thread starts.
_LARGEST_BLOCK = 1 << 19  # elements, where the size is not ours to choose
_SETITEM, _MATMUL = OPS["setitem"], OPS["matmul"]


class Node:
    """A value. Unless it is computed, it is `kernel` of its inputs, or with no kernel, runs of their rows in a row."""

    nbytes = 0  # for the worker's accounts, in which it may stand for its value
    seconds = 0.0  # that its kernel has taken, in passes that are timed

    def __init__(self, shape: Any, dtype: Any, inputs: Sequence[Node] = (), kernel: Kernel | None = None) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.inputs, self.kernel = inputs, kernel
        self.value: Any = None
        self.runs: Sequence[range] = ()
        # The rows at which it, or something that it is made from, passes from one run to another.
        self.cuts: frozenset[int] = frozenset().union(*[x.cuts for x in inputs])
        # The rows that a block must have for the bits to be right, as after a product. 0 if any number will do.
        self.block: int = max([x.block for x in inputs], default=0)
        self.calls_blas: bool = any(x.calls_blas for x in inputs)  # which has threads of its own
        self.widest: int = max([math.prod(shape[1:]), *[x.widest for x in inputs if x.follows(self)]])

    @property
    def rows(self) -> Node:
        """The node whose rows are computed for it."""
        return self

    def follows(self, result: Node) -> bool:
        """Whether each row of the result takes its own row of this input, and not all of it."""
        return self.ndim >= max(1, result.ndim) and self.shape[0] == result.shape[0]


class Write(Node):
    """`base` with `base[key]` set to another node. `overwrites` says that its owner has no more use for the base."""

    def __init__(self, base: Node, key: Any, value: Node, overwrites: bool) -> None:
        super().__init__(base.shape, base.dtype, (base, value))
        self.key, self.overwrites = key, overwrites

    @property
    def rows(self) -> Node:
        return self.inputs[1]


class Total(Node):
    """What a `Fold` makes of the blocks of some nodes' rows."""

    def __init__(self, spec: TensorSpec, inputs: Sequence[Node], fold: Fold) -> None:
        super().__init__(spec.shape, spec.dtype)
        self.fold, self._shares = fold, Node(inputs[0].shape[:1], spec.dtype, inputs, fold.share)
        self.block = self._shares.block = fold.rows

    @property
    def rows(self) -> Node:
        return self._shares


def leaf(array: Array) -> Node:
    node = Node(array.shape, array.dtype)
    node.value = array
    return node


def may_wait(op: Op, specs: Sequence[TensorSpec], attrs: Attrs, outputs: Sequence[TensorSpec]) -> bool:
    """Whether an op with this signature could be part of a group. None of those can fail but for lack of memory."""
    every = [*specs, *outputs]
    if len(outputs) != 1 or any(x.nbytes is None for x in every):
        return False
    if max(x.nbytes or 0 for x in every) < LARGE_BYTES or not elements(outputs[0]):
        return False
    if op is _MATMUL:
        return long_axis(*specs) is not None
    if op is PATCHED:
        return bool(attrs["axis"] == -specs[attrs["patched"]].ndim)
    if op.reduces:  # NumPy adds up each lane by itself, in the same order wherever it lies.
        if 0 in many_axes(attrs.get("axis"), specs[0].ndim):
            return fold_of(op.name, specs[0], attrs, outputs[0]) is not None
        converts = attrs.get("dtype") is not None or (op.name == "mean" and specs[0].dtype != outputs[0].dtype)
        return not converts and specs[0].dtype not in HALF
    return op is _SETITEM or (
        op.elementwise and op.allocates and not (op.name == "pow" and outputs[0].dtype in INTEGRAL)
    )


def defer(
    op: Op, attrs: Attrs, kernel: Kernel, spec: TensorSpec, inputs: Sequence[Node], reuse: bool, threads: int
) -> Node | None:
    """The node for an op that `may_wait`, or None if with these inputs it has to run now, or would gain nothing."""
    if any(isinstance(x, Total) or x.dtype in COMPLEX for x in inputs) or spec.dtype in COMPLEX:
        return None
    alone = (op is _SETITEM or op.reduces or reuse) and op is not PATCHED and all(x.value is not None for x in inputs)
    if alone and (threads == 1 or inputs[op is _SETITEM].value.nbytes < SHARED_BYTES):
        return None
    if op is _MATMUL:
        node = _product(spec, *inputs)
    elif op.reduces and 0 in many_axes(attrs.get("axis"), inputs[0].ndim):
        node = _total(op, attrs, spec, *inputs)
    else:
        node = _by_element(op, attrs, kernel, spec, inputs, reuse)
    rows = node and node.rows
    return None if rows and rows.block and (rows.cuts or rows.block * rows.widest > _LARGEST_BLOCK) else node


def _product(spec: TensorSpec, left: Node, right: Node) -> Node | None:
    if not all(suits_blas(x.value) for x in (left, right) if x.value is not None):
        return None
    if left.shape[1] > left.shape[0]:
        if left.value is None or right.value is not None:
            return None
        shape: Any = spec.shape
        fold = Fold(PANEL_ROWS, lambda a, b: a.T @ b, shape, lambda shares: sum(shares, np.zeros(shape, spec.dtype)))
        node: Node = Total(spec, (leaf(left.value.T), right), fold)
    elif right.value is None:
        return None
    else:
        node = Node(spec.shape, spec.dtype, (left, right), np.matmul)
    node.block, node.rows.calls_blas = PANEL_ROWS, True
    return node


def _total(op: Op, attrs: Attrs, spec: TensorSpec, x: Node) -> Node | None:
    fold = fold_of(op.name, TensorSpec(x.shape, x.dtype), attrs, spec)
    suits = x.block == 0 if x.value is None else in_row_order(x.value, strictly=True)
    return Total(spec, (x,), fold) if fold and suits else None


def _by_element(
    op: Op, attrs: Attrs, kernel: Kernel, spec: TensorSpec, inputs: Sequence[Node], reuse: bool
) -> Node | None:
    if not all(
        in_row_order(x.value, not isinstance(op.kernel, np.ufunc) and op.name != "where")
        for x in inputs
        if x.value is not None
    ):
        return None
    if op is PATCHED:
        *inputs, edges = inputs
        inputs[attrs["patched"]] = _patched(inputs[attrs["patched"]], edges, range(*attrs["own"]), attrs["before"])
        op = OPS[attrs["op"]]
        kernel = op.kernel
        if op is not _SETITEM and inputs[attrs["patched"]].ndim < spec.ndim:
            return None
    if op is _SETITEM:
        return _write(attrs["index"], reuse, *inputs)
    node = Node(spec.shape, spec.dtype, inputs, op.kernel if isinstance(op.kernel, np.ufunc) else kernel)
    if not all(x.value is not None or x.follows(node) for x in inputs) or not _has_blocks(node, *inputs):
        return None
    return Write(inputs[0], ..., node, True) if reuse and inputs[0].value is not None else node


def _has_blocks(node: Node, *inputs: Node) -> bool:
    return all(math.prod(x.shape[1:]) <= WIDEST_ROW for x in (node, *inputs) if x.follows(node))


def _patched(x: Node, edges: Node, own: range, before: int) -> Node:
    runs = [range(before), range(x.shape[0])[own.start : own.stop], range(before, edges.shape[0])]
    node = Node((sum(map(len, runs)), *x.shape[1:]), x.dtype, (edges, x, edges))
    inside = {cut - runs[1].start + before for cut in x.cuts if cut in runs[1]}
    node.runs, node.cuts = runs, frozenset({before, before + len(runs[1]), *inside})
    return node


def _write(index: Any, reuse: bool, base: Node, value: Node, *operands: Node) -> Node | None:
    if base.value is None or any(x.value is None or x.ndim or x.dtype not in INTEGRAL for x in operands):
        return None
    try:
        key = checked_key(base.value, index, [x.value for x in operands])
        shape = base.value[key].shape
    except IndexError:  # which the op raises when it runs
        return None
    return (
        Write(base, key, value, reuse) if shape == value.shape and math.prod(shape) > 1 and _has_blocks(value) else None
    )
