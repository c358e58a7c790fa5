"""Executing a queue's instructions."""

from __future__ import annotations

import logging
import math
import threading
import time
import traceback
from collections import deque
from typing import Any

import numpy as np

from farside.core.errors import InvalidArgumentError, ResourceExhaustedError, translate
from farside.core.wire import protocol
from farside.core.wire.codec import encode_failure
from farside.core.wire.protocol import FIRST_OPCODE, MAX_OPEN_ELEMENTS, WORD
from farside.ops.binding import is_exclusive
from farside.ops.state import RECEIVE
from farside_protos import worker_pb2 as pb
from farside_server.backends.devices import Device
from farside_server.execution.accounts import Event, Totals
from farside_server.execution.background import Background
from farside_server.execution.environment import WorkerEnvironment
from farside_server.execution.fuser import Fuser
from farside_server.execution.heap import return_free_memory
from farside_server.execution.leftovers import left_by
from farside_server.execution.memory import TENSOR_OVERHEAD
from farside_server.execution.open_ops import QUICK_ELEMENTS, Unusual
from farside_server.execution.plans import SMALL_BYTES, Plan, compile_plan
from farside_server.execution.queue import Inherited, Queue, Stopped
from farside_server.execution.reassembly import Reassembly, directive_width
from farside_server.execution.services import Services

_log = logging.getLogger("farside.worker")

# A client that keeps to its own bounds stays far below this.
_MAX_BACKLOG_BYTES = 512 * protocol.MIB
_CREDIT_BYTES = 4 * SMALL_BYTES
_QUICK_CODE_BYTES = 512
_REPORT_SECONDS = 0.001


class Runner:
    def __init__(self, services: Services, queue: Queue, device: Device) -> None:
        self.queue = queue
        self.thread: Background[tuple[bytes, bool]] = Background(
            f"farside queue {queue.id:x}", self._work, return_free_memory
        )
        self._services = services
        self._environment = WorkerEnvironment(services, queue, device)
        self.backend, self._budget = self._environment.backend, self._environment.budget
        self._plans: dict[int, Plan] = {}
        self._signature_bytes = 0
        self._credit = 0
        self._code = Reassembly()
        self._submitted = self._finished = 0  # bytes of code; each has one writer
        self._totals = Totals()  # but for the runs of the plans that are still in the table
        self._totals_lock = threading.Lock()
        self._issued = self._receives = 0
        self._reported, self._awaited = 0.0, False
        self._fuser = Fuser(queue, self._environment, self, services)
        self._environment.unsettled, self._environment.settle_them = self._fuser.held, self._fuser.flush

    def totals(self) -> Totals:
        totals = Totals()
        with self._totals_lock:
            totals.add(self._totals)
            receives = self._receives + _count(list(self._plans.values()), totals)
        settled = totals.ops.total() + totals.failures.total() + totals.discards + receives
        totals.queue_depth = max(0, self._issued - settled) if self.busy else 0
        return totals

    def _forget(self, opcodes: list[int]) -> None:
        with self._totals_lock:
            self._receives += _count([self._plans.pop(opcode) for opcode in opcodes], self._totals)

    @property
    def busy(self) -> bool:
        return self._finished < self._submitted

    def pause(self) -> int:
        """No op begins but the one after that whose id this gives."""
        self.queue.pause()
        return max(self._fuser.last, self.queue.done)

    def submit(self, segment: pb.Segment) -> None:
        code = segment.code
        if self._submitted - self._finished + self._code.held + len(code) > _MAX_BACKLOG_BYTES:
            raise ResourceExhaustedError(f"more than {_MAX_BACKLOG_BYTES} bytes of instructions wait on one queue")
        self._issued, self._awaited = segment.issued, segment.awaited
        if len(code) <= _QUICK_CODE_BYTES and not (segment.more or self.busy or self._code.held):
            # Waking the queue's thread and the stream's would take far longer than a few tiny ops do.
            began, done = time.perf_counter(), self.queue.done
            with np.errstate(all="ignore"):
                code = code[self._run(code, quick_only=True)[0] * WORD :]
            self._totals.kernel_seconds += time.perf_counter() - began
            if self.queue.closed:
                self.queue.store.clear()
            if self.queue.done != done:
                self._services.notify()
            if not code:
                return
        self._submitted += len(code)
        self.thread.add((code, segment.more))

    def _work(self, segments: deque[tuple[bytes, bool]]) -> None:
        with np.errstate(all="ignore"):
            while segments:
                (code, more), began = segments.popleft(), time.perf_counter()
                self._reported = began
                try:
                    if not self.queue.closed:
                        self._code.feed(code, more, self._run)
                    if self._fuser.held and not segments:
                        self._fuser.linger(segments.__len__, not self._awaited)
                except Exception as error:
                    self._services.reject(error)
                if self.queue.closed:
                    self.queue.store.clear()
                self._totals.kernel_seconds += time.perf_counter() - began - self._environment.waited
                self._environment.waited = 0.0
                self._finished += len(code)
                self._services.notify()

    def _run(self, code: bytes, quick_only: bool = False) -> tuple[int, int]:
        """The hot loop. Gives the word at which it stopped, and the width of the instruction that is cut short there.

        What it raises is a malformed instruction; an op's own failure is recorded in the queue.
        """
        queue, plans = self.queue, self._plans
        store = queue.store
        words = memoryview(code).cast("q")
        position, end = 0, len(words)
        unobserved = self._services.events is None and not self._services.config.log_device_placement
        execute, fuser, held = self._execute if unobserved else self._observe, self._fuser, self._fuser.held
        if fuser.awaited:
            position = self._flush_for_watchers(words, 0)
        while position < end:
            word = words[position]
            if word < 0:
                store.pop(-word, None)
                position += 1
                continue
            if word < FIRST_OPCODE:
                width = directive_width(words, position)
                if position + width > end or (quick_only and word != protocol.INHERIT):
                    return position, width
                self._directive(code, words, position)
                position += width
                continue
            plan = plans[word]
            if position + plan.width > end or (quick_only and not (plan.quick and self._credit >= plan.charge)):
                return position, plan.width
            op_id = words[position + 1]
            if op_id <= queue.done:
                raise InvalidArgumentError(f"op {op_id} is out of order")
            try:
                if op_id > queue.bar:
                    if quick_only and op_id <= queue.limit:
                        return position, plan.width
                    if not queue.admits(op_id):
                        raise Stopped
                if (small := plan.open) is not None:
                    if held and not fuser.lets_pass(plan, words, position, self._credit >= plan.charge):
                        fuser.flush()
                        if op_id > queue.limit:
                            raise Stopped
                    try:
                        first = small.run(
                            store, words, position, code, QUICK_ELEMENTS if quick_only else MAX_OPEN_ELEMENTS
                        )
                    except Unusual:
                        if quick_only:
                            return position, plan.width
                        self._environment.op_id = op_id
                        first = small.run_with_care(store, words, position, code, self._environment)
                    if not small.in_place:  # A write is made by now, so it may not be refused.
                        self._credit -= (charge := TENSOR_OVERHEAD + first.nbytes)
                        if self._credit < 0:
                            self._refill(op_id, charge)
                    store[op_id] = first
                    plan.runs += 1
                    if held:
                        fuser.passed(plan, op_id)
                    else:
                        queue.done = op_id
                elif (count := plan.plain_inputs) and unobserved and not held:
                    self._credit -= plan.charge
                    if self._credit < 0:
                        self._refill(op_id, plan.charge)
                    first = store.get(words[position + 2])
                    second = store.get(words[position + 1 + count])
                    if first is None or second is None:
                        raise _mismatch(plan)
                    # The shapes keep the result small whatever the dtypes are, so those are spared a test here.
                    if first.shape != plan.first_shape or second.shape != plan.second_shape:
                        raise _mismatch(plan)
                    store[op_id] = plan.kernel(first, second) if count == 2 else plan.kernel(first)
                    plan.runs += 1
                    queue.done = op_id
                elif plan.operands is not None and unobserved:
                    self._run_carried(plan, op_id, plan.operands(code, (position + 2) * WORD))
                    queue.done = op_id
                elif not ((held or plan.may_wait) and self._fuse(plan, op_id, code, words, position)):
                    execute(plan, op_id, self._gather(plan, code, words, position))
                    if plan.peers:
                        queue.retire(op_id)
                    else:
                        queue.done = op_id
                    if plan.charge > SMALL_BYTES:
                        self.report()
            except BaseException as error:
                fuser.flush()
                if plan.open is not None and plan.open.in_place:
                    self._inherit(op_id, words[position + 2])
                self.fail(plan, op_id, error)
            first = second = None
            position += plan.width
            if op_id >= queue.next_watch:
                position = self._flush_for_watchers(words, position)
                queue.serve_watchers()
        return end, 0

    def _flush_for_watchers(self, words: memoryview, position: int) -> int:
        """First apply the releases that come next, which may spare the group some results, but none that is watched."""
        while position < len(words) and 0 < -words[position] < self.queue.next_watch:
            self.queue.store.pop(-words[position], None)
            position += 1
        self._fuser.flush()
        return position

    def report(self) -> None:
        """Tell the client of progress within a segment, but not too often, since that takes the GIL from kernels."""
        if (now := time.perf_counter()) > self._reported + _REPORT_SECONDS:
            self._reported = now
            self._services.notify()

    def _fuse(self, plan: Plan, op_id: int, code: bytes, words: memoryview, position: int) -> bool:
        """Give an op to the fuser. If that leaves it to be run alone, all before it have settled."""
        for _ in range(1 + bool(self._fuser.held)):  # It may begin the next group.
            arrays = self._gather(plan, code, words, position)
            inputs = [x if own.inline else words[position + own.at] for own, x in zip(plan.inputs, arrays, strict=True)]
            if not self._services.config.log_device_placement and self._fuser.take(plan, op_id, inputs, arrays):
                return True
            arrays.clear()
            self._fuser.flush()
            if op_id > self.queue.limit:
                raise Stopped
        return False

    def _directive(self, code: bytes, words: memoryview, position: int) -> None:
        if words[position] == protocol.INHERIT:
            new, old = words[position + 1], words[position + 2]
            if self._fuser.held and new > self.queue.done:
                self._fuser.inherit(new, old)
            elif new <= self.queue.done and new not in self.queue.store:
                self._inherit(new, old)
            return
        if words[position] != protocol.DEFINE:
            self._fuser.flush()
        if words[position] == protocol.FORGET:
            self._forget(list(self._plans))
            self._signature_bytes = 0
        elif words[position] == protocol.RESUME:
            self.queue.resume(words[position + 1])
        else:
            opcode, size, start = words[position + 1], words[position + 2], (position + 3) * WORD
            if not FIRST_OPCODE <= opcode < FIRST_OPCODE + protocol.MAX_SIGNATURES:
                raise InvalidArgumentError(f"there is no opcode {opcode} for a signature")
            self._signature_bytes += size
            if self._signature_bytes > protocol.MAX_SIGNATURE_BYTES:
                raise ResourceExhaustedError(f"a queue's signatures take over {protocol.MAX_SIGNATURE_BYTES} bytes")
            if opcode in self._plans:
                self._forget([opcode])
            self._plans[opcode] = compile_plan(code[start : start + size], self.backend)

    def _inherit(self, new: int, old: int) -> None:
        if (value := self.queue.store.get(old)) is not None:
            self._budget.hold(leftover := left_by(value))
            self.queue.leave(new, leftover)

    def _refill(self, op_id: int, charge: int) -> None:
        self._credit, self._environment.op_id = 0, op_id
        self._budget.reserve(charge, self._services.session_id, self._environment.check_cancelled)
        self._credit = self._budget.credit(_CREDIT_BYTES)
        self._budget.settle(charge)

    def _gather(self, plan: Plan, code: bytes, words: memoryview, position: int) -> list[Any]:
        store, arrays = self.queue.store, []
        for at, shape, dtype, inline in plan.inputs:
            if inline:
                value: Any = np.ndarray(shape, dtype, code, (position + at) * WORD).copy()
            else:
                value = store.get(words[position + at])
                if value is None or value.shape != shape or value.dtype != dtype:
                    raise _mismatch(plan)
                if not shape and isinstance(value, np.generic):  # from an open op
                    value = store[words[position + at]] = np.array(value)
            arrays.append(value)
        return arrays

    def _execute(self, plan: Plan, op_id: int, arrays: list[Any]) -> None:
        env = self._environment
        env.op_id = op_id
        try:
            if plan.inplace is not None and is_exclusive(arrays, ordered=plan.ordered):
                if plan.workspace > SMALL_BYTES:
                    env.reserve(plan.workspace)
                plan.inplace(*arrays, **plan.attrs)
                self.queue.store[op_id] = arrays[0]
            else:
                self._compute(plan, op_id, arrays)
        finally:
            env.leave()
        plan.runs += 1

    def _run_carried(self, plan: Plan, op_id: int, operands: tuple[Any, ...]) -> None:
        """`_gather` and `_execute` in one, for a kernel that checks its own inputs."""
        env, store, made = self._environment, self.queue.store, ()
        self._credit -= plan.charge
        if self._credit < 0:
            self._refill(op_id, plan.charge)
        env.op_id = op_id
        try:
            made = plan.kernel(env, *map(store.get, operands[:-1]), operands[-1])
        finally:
            env.leave(made)
        for tensor, value in enumerate(made, op_id - len(made) + 1):
            store[tensor] = value
        plan.runs += 1

    def execute(self, plan: Plan, op_id: int, arrays: list[Any]) -> None:
        (self._execute if self._services.events is None else self._observe)(plan, op_id, arrays)

    def _observe(self, plan: Plan, op_id: int, arrays: list[Any]) -> None:
        """Execute an op for a client that is profiling, or on a worker that logs placement."""
        if self._services.config.log_device_placement:
            _log.info("%s on %s", plan.name, self.queue.device_name)
        began = time.perf_counter()
        try:
            self._execute(plan, op_id, arrays)
        except (Exception, Inherited):
            self.record(plan, op_id, began, time.perf_counter(), "failed")
            raise
        self.record(plan, op_id, began, time.perf_counter())

    def record(self, plan: Plan, op_id: int, began: float, ended: float, kind: str = "op", group: int = 0) -> None:
        if (events := self._services.events) is not None:
            nbytes = sum(math.prod(item.shape) * item.dtype.itemsize for item in plan.inputs if item.inline)
            shapes: Any = [x.shape for x in plan.inputs or (() if plan.counted else plan.outputs)]
            name = plan.name if plan.step_of in ("", plan.name) else f"{plan.step_of} ({plan.name})"
            if plan.op is not None and plan.op.carries is not None:
                name, shapes, nbytes = plan.step_of, plan.op.carries(**plan.attrs), 0
            events.append(Event(kind, name, self.queue.id, op_id, began, ended, tuple(shapes), nbytes, group))

    def _compute(self, plan: Plan, op_id: int, arrays: list[Any]) -> None:
        env = self._environment
        if plan.charge > SMALL_BYTES:
            env.reserve(plan.charge)
        else:
            self._credit -= plan.charge
            if self._credit < 0:
                self._refill(op_id, plan.charge)
        if plan.demand is not None:
            env.reserve(plan.demand(*arrays, **plan.attrs))
        stateful = plan.op is not None and plan.op.stateful
        if stateful:
            env.enter(plan)
            result = plan.kernel(env, *arrays)
        else:
            result = plan.kernel(*arrays)
        store, made = self.queue.store, result if plan.multiple else (result,)
        env.leave(made or ())
        if not plan.multiple:
            store[op_id] = result
        elif result:
            store.update(zip(range(op_id - len(result) + 1, op_id + 1), result, strict=True))
        if plan.unsized and plan.demand is None:
            self._budget.note(sum(getattr(value, "nbytes", 0) for value in made))
            if not stateful:
                self._keep_or_drop(plan, op_id)

    def _keep_or_drop(self, plan: Plan, op_id: int) -> None:
        """Fail an op whose outputs, sized only now, have taken the worker past its limit."""
        try:
            self._environment.reserve(0)
        except (ResourceExhaustedError, Stopped):
            for tensor in range(op_id - len(plan.outputs) + 1, op_id + 1):
                self.queue.store.pop(tensor, None)
            raise

    def fail(self, plan: Plan, op_id: int, error: BaseException) -> None:
        queue = self.queue
        source = plan.peers[0] if plan.op is RECEIVE and plan.peers else None
        if source and source.session == self._services.session_id and source.queue != queue.id:
            queue.receive_anyway(op_id)
        if isinstance(error, Stopped) or queue.state.failure is not None:  # An op that was held back has failed first.
            self._totals.discards += 1
            queue.discard(op_id)
            return
        failure = pb.Failure()
        if isinstance(error, Inherited):
            failure.CopyFrom(error.failure)
        else:
            origin = error.__cause__ or error
            foreign = plan.op is not None and (plan.op.version or origin is not error)
            lines = traceback.format_exception(origin) if foreign else ()
            failure.CopyFrom(encode_failure(translate(error), traceback="".join(lines)))
            _log.info("%s failed on %s: %s: %s", plan.name, queue.device_name, failure.kind, failure.message[:300])
            if failure.kind == ResourceExhaustedError.__name__:
                queue.census = queue.take_census()
        if not failure.op_id:
            failure.op = plan.step_of or failure.op or plan.name
            failure.device = queue.device_name
            failure.executor, failure.op_id = protocol.split_queue_id(queue.id)[0], op_id
        self._totals.failures[plan.name if plan.op else "unknown"] += 1
        queue.fail(op_id, failure)
        self._services.notify()


def _count(plans: list[Plan], totals: Totals) -> int:
    """Add the runs of ops to the totals, and give those of receives."""
    for plan in plans:
        if plan.counted and plan.runs:
            totals.ops[plan.name] += plan.runs
    return sum(plan.runs for plan in plans if not plan.counted)


def _mismatch(plan: Plan) -> InvalidArgumentError:
    return InvalidArgumentError(f"an input of {plan.name} does not exist, or is not what its signature says")
