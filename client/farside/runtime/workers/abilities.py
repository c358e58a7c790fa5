"""What a worker can run, as it said at the start of the session."""

from __future__ import annotations

from collections.abc import Iterable

from farside.core.dtypes import BFLOAT16, NAMES, DType
from farside.core.wire.protocol import PYTHON
from farside.ops.aten import CALL
from farside.ops.table import OPS, Op
from farside_protos import worker_pb2 as pb

# A worker of the first release does not list what it has. That is every built-in op and dtype but these.
_FIRST_FILE_OPS = ("describe", "exists", "listdir", "makedirs", "parts_folder", "read", "rmtree", "write")
_LATER_FAMILIES = ("code.", "file.", "mesh.", "numpy.", "torch.")
LATER_OPS = frozenset({"linalg.eig", "linalg.eigvals", *[name for name in OPS if name.startswith(_LATER_FAMILIES)]}) - {
    f"file.{name}" for name in _FIRST_FILE_OPS
}
LATER_DTYPES = frozenset({BFLOAT16})


def _has(name: str, listed: frozenset[str] | None, later: frozenset[str]) -> bool:
    return name not in later if listed is None else name in listed


class Abilities:
    def __init__(self, welcome: pb.Welcome) -> None:
        self._version = welcome.version
        self._plugin_ops = dict(welcome.plugin_ops)
        self.opens = {index for index, device in enumerate(welcome.devices) if device.opens}
        self._runs_code, self._python = welcome.abilities.runs_code, welcome.abilities.python
        self._torch = {index: device.torch for index, device in enumerate(welcome.devices)}
        listed = welcome.HasField("abilities")
        self._ops = frozenset(welcome.abilities.ops) if listed else None
        self._dtypes = frozenset(welcome.abilities.dtypes) if listed else None

    def lack(self, ops: Iterable[Op], dtypes: Iterable[DType] = ()) -> tuple[Op | None, str] | None:
        """The first of these that the worker lacks: the op if it is one, and what to say after the worker's name."""
        for op in ops:
            if op.version:
                if (theirs := self._plugin_ops.get(op.name)) != op.version:
                    has = "does not have this op" if theirs is None else f"has this op from {theirs}"
                    return op, (
                        f"{has}, and the client has it from {op.version}; "
                        "start the worker with `farside worker --plugin` and the same plug-in"
                    )
            elif not _has(op.name, self._ops, LATER_OPS):
                return op, self._too_old("this op")
            elif op.runs_code and not self._runs_code:
                return op, (
                    "does not run its clients' code; start it with `farside worker --allow-code`, or pass "
                    "allow_code=True to its launcher"
                )
            elif op.runs_code and self._python != PYTHON:
                return op, f"runs {self._python}, and cannot run the code of a client on {PYTHON}; give both one Python"
        for dtype in dtypes:
            if not _has(NAMES[dtype], self._dtypes, LATER_DTYPES):
                return None, self._too_old(f"the dtype {NAMES[dtype]}")
        return None

    def runs_torch(self, device: int) -> bool:
        return bool(self._torch.get(device))

    def lack_of_torch(self, device: int, ours: str) -> str | None:
        """What to say after the worker's name, unless a device runs the ops of this version of torch."""
        if not _has(CALL.name, self._ops, LATER_OPS):
            return self._too_old("farside.torch")
        if not (theirs := self._torch.get(device)):
            return "does not run torch on this device; use a GPU, or start it with `farside worker --backend torch`"
        if theirs.split(".")[:2] != ours.split(".")[:2]:
            return f"has torch {theirs}, whose ops differ from those of the client's {ours}; give both one release"
        return None

    def _too_old(self, what: str) -> str:
        return f"runs Farside {self._version}, which does not have {what}; upgrade that worker to the client's release"
