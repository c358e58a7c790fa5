"""Holding back a queue's large ops, until it is known which of their results are wanted, and then running them as one.

Meanwhile a node stands in the store for each result, so one whose release has come is not there. Views, small ops
and a mesh's edges run at once, but nothing is settled until all that came before it is. Any other op ends the group. If
memory is short or a halt has come, the ops that were held run one by one instead, and fail or stop as they would have.
"""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from farside.core.dtypes import Array
from farside.core.tensor_spec import TensorSpec
from farside.graph.fusion.means import Means
from farside.graph.fusion.nodes import Node, Write, defer, leaf
from farside.graph.fusion.passes import MOST_OPS, Rows, evaluate
from farside.graph.fusion.whole import is_ufunc, order_of, run_into
from farside.graph.fusion.writes import may_overwrite, prepare
from farside.ops.binding import is_exclusive
from farside.ops.folds import LARGE_BYTES
from farside.ops.mesh.moves import MOVE
from farside_server.execution.environment import WorkerEnvironment
from farside_server.execution.leftovers import left_by
from farside_server.execution.plans import Plan
from farside_server.execution.queue import Queue, Stopped
from farside_server.execution.services import Services

_log = logging.getLogger("farside.worker")

_LONGEST_WAIT = 0.002  # for more ops
_WAIT_PER_BYTE = 2e-11  # about a tenth of the time that an op takes to make it
_NAP = 0.0002


class Steps(Protocol):
    """The runner's ways with a single op."""

    def execute(self, plan: Plan, op_id: int, arrays: list[Any]) -> None: ...

    def fail(self, plan: Plan, op_id: int, error: BaseException) -> None: ...

    def report(self) -> None: ...

    def record(self, plan: Plan, op_id: int, began: float, ended: float, *, group: int) -> None: ...


class _Alone(Node):
    """An op that can join no group. It waits only to see whether an input is released."""


class _Entry(NamedTuple):
    plan: Plan
    op_id: int
    inputs: list[Any]  # a tensor's id, or an array that came in the instruction
    node: Node | None  # None if it has run


class Fuser:
    def __init__(self, queue: Queue, env: WorkerEnvironment, steps: Steps, services: Services) -> None:
        self.held: list[_Entry] = []  # always the same list
        self.last = 0  # the id of the latest op that has been held
        self._queue, self._env, self._steps, self._services = queue, env, steps, services
        self._leaves: dict[int, Node] = {}  # by id. They are the group's only references to its inputs.
        self._heirs: dict[int, int] = {}  # for each result that replaces a tensor, that tensor's id

    @property
    def awaited(self) -> bool:
        """Whether a fetch or a send wants something that cannot settle before the group has run."""
        return bool(self.held) and self._queue.next_watch <= self.held[-1].op_id

    def take(self, plan: Plan, op_id: int, inputs: list[Any], arrays: list[Any]) -> bool:
        """Hold an op back, or run it without ending the group. If neither can be done, the caller has to `flush`."""
        held = self.held
        if held and self._is_closed_to(op_id):
            return False
        if plan.may_wait and plan.op is not None:
            nodes = [
                x if isinstance(x, Node) else self._leaves.get(_id(i)) or leaf(x)
                for i, x in zip(inputs, arrays, strict=True)
            ]
            reuse = plan.inplace is not None
            node = defer(plan.op, plan.attrs, plan.kernel, plan.outputs[0], nodes, reuse, self._env.threads)
            if node is None and not (held or reuse) and is_ufunc(plan.op):
                node = _Alone(plan.outputs[0].shape, plan.outputs[0].dtype)
            if node is not None:
                for tensor, x in zip(map(_id, inputs), nodes, strict=True):
                    if tensor and x.value is not None:
                        self._env.hold(self._leaves.setdefault(tensor, x).value)  # it may outlive its release
                self._queue.store[op_id] = node
                held.append(_Entry(plan, op_id, inputs, node))
                self.last = op_id
                return True
        if (
            plan.op is MOVE
            and isinstance(arrays[0], Node)
            and not arrays[0].block
            and plan.brief
            and plan.attrs["axis"] == 0
        ):
            arrays[0] = Rows(arrays[0])
        if not (held and plan.brief) or any(isinstance(x, Node) for x in arrays) or not self._is_cheap(plan, arrays):
            return False
        self._steps.execute(plan, op_id, arrays)  # which flushes if it has to wait long for a peer
        if held:
            self.passed(plan, op_id)
        else:
            self._queue.retire(op_id)
        return True

    def inherit(self, new: int, old: int) -> None:
        """Hold on to a tensor that a result of the group replaces, in case that is not computed."""
        if (value := self._queue.store.get(old)) is not None:
            self._heirs[new] = old
            if not isinstance(value, Node) and old not in self._leaves:
                self._leaves[old] = leaf(value)
                self._env.hold(value)

    def lets_pass(self, plan: Plan, words: memoryview, position: int, has_room: bool) -> bool:
        """Whether an op with an open signature may run without ending the group."""
        if plan.inplace or not has_room or self._is_closed_to(words[position + 1]):
            return False
        inputs = [self._queue.store.get(words[position + own.at]) for own in plan.inputs if not own.inline]
        return not any(isinstance(x, Node) for x in inputs)

    def _is_closed_to(self, op_id: int) -> bool:
        last = self.held[-1]
        return len(self.held) >= MOST_OPS or isinstance(last.node, Write | _Alone) or op_id <= last.op_id

    def passed(self, plan: Plan, op_id: int) -> None:
        self.held.append(_Entry(plan, op_id, [], None))
        self.last = op_id

    def _is_cheap(self, plan: Plan, arrays: list[Any]) -> bool:
        """Whether a brief op has room beside the group's inputs, and would take little from its results."""
        try:
            copied = plan.demand(*arrays, **plan.attrs) if plan.demand else 0
            return copied < LARGE_BYTES and self._env.reserve_if_free(plan.charge + copied)
        finally:
            self._env.leave()

    def linger(self, more: Callable[[], object], patient: bool) -> None:
        """There is no more code. If `patient`, wait a little for the ops that may follow. If none do, flush."""
        nbytes = sum(entry.plan.outputs[0].nbytes or 0 for entry in self.held if entry.node)
        until = time.perf_counter() + min(_LONGEST_WAIT, nbytes * _WAIT_PER_BYTE) * patient
        while not (more() or self.awaited) and time.perf_counter() + _NAP < until:
            time.sleep(_NAP)
        if not more():
            self.flush()

    def flush(self) -> None:
        if not self.held:
            return
        entries, leaves, self._leaves = self.held.copy(), self._leaves, {}
        heirs, self._heirs = self._heirs, {}
        self.held.clear()
        try:
            if not isinstance(entries[0].node, _Alone):
                self._together(entries, leaves)
                entries.clear()
        except (Stopped, Exception) as error:
            if not isinstance(error, Stopped | MemoryError):
                _log.exception("a group of ops failed, and they are run one by one instead")
        finally:
            self._env.leave()
        if entries:  # out here, where no traceback holds an array
            self._one_by_one(entries, leaves, heirs)
        self._queue.serve_watchers()
        self._steps.report()

    def _reserve(self, nbytes: int) -> None:
        if not self._env.reserve_if_free(nbytes):
            raise MemoryError  # One by one the ops may fit, with no other client made to give way.

    def _allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        self._reserve(TensorSpec(shape, dtype).nbytes or 0)
        return self._env.empty(shape, dtype)

    def _together(self, entries: list[_Entry], leaves: dict[int, Node]) -> None:
        """If this raises, it has changed nothing."""
        queue, env, began = self._queue, self._env, time.perf_counter()
        means = Means(
            self._allocate, env.check_cancelled, self._services.events is not None, env.threads, self._reserve
        )
        env.op_id = entries[-1].op_id
        env.check_cancelled()
        wanted = {entry.op_id: entry.node for entry in entries if entry.node and entry.op_id in queue.store}
        evaluate([node for node in wanted.values() if not isinstance(node, Write)], means)
        failure, group = None, entries[0].op_id * any(entry.node for entry in entries[1:])
        if isinstance(write := wanted.get(entries[-1].op_id), Write):
            stored = queue.store.get(_id(entries[-1].inputs[0])) is write.inputs[0].value
            finish = prepare(write, may_overwrite(write, leaves.values(), stored), means)
            try:
                finish()
            except Exception as error:  # The base may be half written, so nothing can be run again.
                failure = error
                if write.overwrites:
                    queue.store.pop(_id(entries[-1].inputs[0]), None)
        env.leave([node.value for node in wanted.values()])
        for plan, op_id, _, made in entries:
            if failure is not None and made is write:
                queue.store.pop(op_id, None)
                self._steps.fail(plan, op_id, failure)
                break
            if made is not None:
                if op_id in wanted:
                    queue.store[op_id] = made.value
                    env.hold(made.value)
                plan.runs += 1
                seconds, made.rows.seconds = made.rows.seconds, 0.0
                self._steps.record(plan, op_id, began, began := began + seconds, group=group)
            queue.retire(op_id)

    def _one_by_one(self, entries: list[_Entry], leaves: dict[int, Node], heirs: dict[int, int]) -> None:
        queue, store = self._queue, self._queue.store
        released = {tensor: x.value for tensor, x in leaves.items() if tensor not in store}
        ops = [(plan, op_id, inputs, node is not None, op_id in store) for plan, op_id, inputs, node in entries]
        last_use = {_id(x): op_id for _, op_id, inputs, *_ in ops for x in inputs}
        last_use.update({old: max(new, last_use.get(old, 0)) for new, old in heirs.items()})
        store.update({op_id: Node((), None) for _, op_id, _, waiting, wanted in ops if waiting and wanted})  # no inputs
        entries.clear()
        leaves.clear()
        for plan, op_id, inputs, waiting, wanted in ops:
            try:
                if op_id > queue.limit:
                    raise Stopped
                if waiting:
                    dying = [x for x in filter(_id, inputs) if x in released and last_use[x] == op_id]
                    dying = [x for x in dying if is_exclusive([released[x]])]
                    arrays = [x if not _id(x) else released[x] if x in released else store[x] for x in inputs]
                    self._run_alone(plan, op_id, arrays, [released[x] for x in dying])
                    del arrays
                    self._env.hold(store[op_id])
                    if not wanted:
                        released[op_id] = store.pop(op_id)
                queue.retire(op_id)
            except BaseException as error:
                for tensor in range(op_id - len(plan.outputs) + 1, op_id + 1):
                    home = released if store.pop(tensor, None) is None else store
                    if (old := heirs.get(tensor)) in released or old in store:
                        home[tensor] = left_by(released[old] if old in released else store[old])
                self._steps.fail(plan, op_id, error)
            released = {tensor: value for tensor, value in released.items() if last_use.get(tensor, 0) > op_id}

    def _run_alone(self, plan: Plan, op_id: int, arrays: list[Any], spare: list[Array]) -> None:
        """`spare` has the inputs that nothing will see again."""
        op, spec, env = plan.op, plan.outputs[0], self._env
        if op is None or plan.inplace or not is_ufunc(op) or (order := order_of(arrays, spec)) is None:
            return self._steps.execute(plan, op_id, arrays)
        shape: Any = spec.shape
        out = next((x for x in spare if spec.accepts(x.shape, x.dtype) and x.flags[order]), None)

        def kernel(*inputs: Array) -> Array:
            into = out
            if into is None:
                into = env.empty(shape, spec.dtype) if order == "C" else env.empty(shape[::-1], spec.dtype).T
            return run_into(into, op.kernel, env.threads, *inputs)

        charge = plan.charge - (0 if out is None else out.nbytes)
        self._steps.execute(dataclasses.replace(plan, kernel=kernel, charge=charge), op_id, arrays)
        plan.runs += 1


def _id(operand: Any) -> int:
    return operand if type(operand) is int else 0
