"""Contexts, executors, handles, placement and dispatch. The other folders use only the names that stand here."""

from farside.runtime import scopes
from farside.runtime.call import Call, Role
from farside.runtime.context.context import WATCHERS, Context, connect
from farside.runtime.context.executor import Executor, cancel, clear_error, executor_for, wait
from farside.runtime.context.state import ContextState, context_of, current_context, open_contexts
from farside.runtime.cuts import Cut, cut_of, within_cut
from farside.runtime.devices import LOCAL, VIRTUAL, Device, DeviceLike, all_devices, as_spec, resolve_device
from farside.runtime.dispatch.copies import copy_on, copy_window, keep_copy
from farside.runtime.dispatch.entry import apply, copy_to, device_near, dispatch_call, from_array, peek, update
from farside.runtime.dispatch.fastpath import fast_paths, issue
from farside.runtime.dispatch.handing import adopt, drop_leftover, hand_over
from farside.runtime.dispatch.issue import check_able
from farside.runtime.dispatch.joint import Joint
from farside.runtime.dispatch.local import check_in_place
from farside.runtime.dispatch.members import members_named, register_virtual
from farside.runtime.dispatch.pinned import Pinned, repeat
from farside.runtime.dispatch.placement import (
    check_copy,
    context_of_inputs,
    default_device,
    mixed_contexts,
    place,
    place_traced,
)
from farside.runtime.dispatch.repeats import Repeats
from farside.runtime.dispatch.templates import Bound
from farside.runtime.dispatch.together import run_together
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.holdings import Holding
from farside.runtime.execution.leftovers import bequeath, sources_of
from farside.runtime.execution.queue import Definition
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.execution.row import Row, wait_for
from farside.runtime.execution.services import LogArchive
from farside.runtime.handles import ABSENT, DebugInfo, Handle, LocalHandle, Operand, identity_of
from farside.runtime.interceptors import HOSTED, Interceptor, VirtualDevice
from farside.runtime.known import Known, can_be_known
from farside.runtime.operands import UnsupportedOperand, native, to_handles
from farside.runtime.scopes import SCOPE, Scope, device, placement_policy, within
from farside.runtime.workers.device import RemoteDevice
from farside.runtime.workers.insight import ask_insight, tell_insight
from farside.runtime.workers.worker import RemoteWorker, ask_all

__all__ = [
    "ABSENT",
    "HOSTED",
    "LOCAL",
    "SCOPE",
    "VIRTUAL",
    "WATCHERS",
    "Bound",
    "Call",
    "Context",
    "ContextState",
    "Cut",
    "DebugInfo",
    "Definition",
    "Device",
    "DeviceLike",
    "Epoch",
    "Executor",
    "Handle",
    "Holding",
    "Interceptor",
    "Joint",
    "Known",
    "LocalHandle",
    "LogArchive",
    "Operand",
    "Pinned",
    "RemoteDevice",
    "RemoteHandle",
    "RemoteWorker",
    "Repeats",
    "Role",
    "Row",
    "Scope",
    "UnsupportedOperand",
    "VirtualDevice",
    "adopt",
    "all_devices",
    "apply",
    "as_spec",
    "ask_all",
    "ask_insight",
    "bequeath",
    "can_be_known",
    "cancel",
    "check_able",
    "check_copy",
    "check_in_place",
    "clear_error",
    "connect",
    "context_of",
    "context_of_inputs",
    "copy_on",
    "copy_to",
    "copy_window",
    "current_context",
    "cut_of",
    "default_device",
    "device",
    "device_near",
    "dispatch_call",
    "drop_leftover",
    "executor_for",
    "fast_paths",
    "from_array",
    "hand_over",
    "identity_of",
    "issue",
    "keep_copy",
    "members_named",
    "mixed_contexts",
    "native",
    "open_contexts",
    "peek",
    "place",
    "place_traced",
    "placement_policy",
    "register_virtual",
    "repeat",
    "resolve_device",
    "run_together",
    "scopes",
    "sources_of",
    "tell_insight",
    "to_handles",
    "update",
    "wait",
    "wait_for",
    "within",
    "within_cut",
]
