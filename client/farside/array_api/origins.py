"""Where a view comes from, and how a write to it becomes a write to the array that owns its elements."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

from farside.array_api import keys, remaps
from farside.array_api.keys import Key
from farside.array_api.remaps import Remap
from farside.core.tensor_spec import TensorSpec
from farside.ops.indexing import ELLIPSIS
from farside.ops.table import OPS, Attrs, Op
from farside.ops.views import THROUGH, WRITE
from farside.runtime import SCOPE, Cut, Handle, Operand, RemoteDevice, to_handles, update

Write: TypeAlias = tuple[Op, tuple[Any, ...], Attrs]  # an op in place, and its operands after the first

_SETITEM = OPS["setitem"]


class Origin:
    """A view that the fast path made has a cut of its root, and gets its key only if that is asked for."""

    __slots__ = ("_key", "base", "born", "cut", "root", "spec", "words")

    base: Any  # A view itself where two keys could not be composed.
    root: Any
    spec: TensorSpec
    cut: Cut | None
    words: tuple[int, ...]
    born: int  # with a cut: the id of the root's handle at the time

    def __init__(self, base: Any, key: Key | Remap, spec: TensorSpec, root: Any) -> None:
        self.base, self._key, self.spec, self.root, self.cut = base, key, spec, root, None

    @property
    def key(self) -> Key | Remap:
        if self.cut is not None and not hasattr(self, "_key"):
            self._key = keys.parse(self.cut.index(self.words), self.base._shape())
        return self._key

    @property
    def keeps_order(self) -> bool:
        """Whether the view is all of its base, in the same order."""
        return self.cut is None and (not key.template if isinstance(key := self.key, Key) else key.op.name == "reshape")

    def is_heir(self) -> bool:
        """Whether the view is all of a root that nothing else refers to, as `arange(6).reshape(2, 3)` is."""
        return self.base is self.root and self.keeps_order and self._references() == _ALONE

    def _references(self) -> int:
        return sys.getrefcount(self.base)

    def as_op(self) -> tuple[Op, Attrs] | None:
        """The op that makes the view from its base alone, unless a position is itself computed."""
        key = self.key
        if key.selection is not None:
            return key.op, {"index": keys.without_operands(key.selection)}
        return None if key.operands else (key.op, key.attrs)


def _only_the_origin() -> int:
    origin = Origin(base := object(), None, None, base)  # type: ignore[arg-type]
    del base
    return origin._references()


_ALONE = _only_the_origin()  # measured, because what a call adds to a reference count differs between Python versions


def is_writable(chain: list[Origin]) -> bool:
    return all(remaps.is_writable(origin.key, origin.base._spec()) for origin in chain)


def direct_write(chain: list[Origin], op: Op, operands: tuple[Any, ...], attrs: Attrs) -> Write | None:
    """A write to the last view of a chain as one op on its root, if it can be that."""
    if len(chain) == 1 and type(key := chain[0].key) is Key and not key.template:
        return op, operands, attrs
    if all(type(origin.key) is Key for origin in chain):
        return None
    if not is_writable(chain):
        raise remaps.read_only()
    if not (op.inplace and all(origin.key.op.name in THROUGH for origin in chain) and _follows_views(chain[0].root._h)):
        return None
    target = Handle()
    target.spec = chain[-1].spec
    stages = [(origin.key.op, origin.key.operands, origin.key.attrs) for origin in chain]
    stages.append((op, to_handles(op, (target, *operands), keep=False)[1:], attrs))
    steps = tuple([(op.name, tuple(attrs.items()), len(own)) for op, own, attrs in stages])
    return WRITE, tuple([x for _, own, _ in stages for x in own]), {"steps": steps}


def _follows_views(root: Handle) -> bool:
    device = root.device
    if SCOPE.get().interceptors or root.shared:
        return False
    if isinstance(device, RemoteDevice):
        return device.spec.device_type == "CPU" and not device.worker.abilities.lack([WRITE])
    return device.is_local


def write_by_steps(chain: list[Origin], handles: list[Handle], op: Op, operands: Any, attrs: Attrs) -> Write:
    """Work out the last view's new value, then that of each base in turn. `handles` has the root's and each view's."""
    for origin in reversed(chain):
        scratch = Operand()
        scratch._h = handles.pop()
        update(op, scratch, operands, attrs)
        if isinstance(key := origin.key, Key):
            op, operands, attrs = _SETITEM, (scratch._h, *key.operands), {"index": key.template}
        else:
            op, operands, attrs = _SETITEM, (remaps.undone(key, handles[-1], scratch._h),), {"index": (ELLIPSIS,)}
    return op, operands, attrs
