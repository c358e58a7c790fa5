"""The error states of a context's executors. Looking at one here does not count as the program having seen it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from farside.insight.dashboard.names import Lines, short, site_of
from farside.runtime import ContextState, Epoch

_MAX_STATES = 8
_MAX_CAUSES = 4
_MAX_ROWS = 8


class Failures:
    def __init__(self, context: ContextState, lines: Lines) -> None:
        self._context, self._lines = context, lines
        self._known: dict[object, dict[str, Any]] = {}  # by all that a description depends on

    def read(self) -> list[dict[str, Any]]:
        known: dict[object, dict[str, Any]] = {}
        for executor in self._context.executors.all:
            if (errors := executor.standing_errors) is None or len(known) == _MAX_STATES:
                continue
            stopped = [epoch for epoch in executor.epochs.values() if not epoch.may_run]
            key = (errors.causes, *[(epoch, epoch.in_flight) for epoch in stopped])
            causes = [
                {
                    "kind": cause.failure.kind,
                    "message": cause.failure.message,
                    "traceback": cause.failure.traceback,
                    "within": cause.failure.call_site,
                    "op": cause.failure.op,
                    "device": short(cause.failure.device),
                    "line": self._lines.number(cause.call_site),
                }
                for _, cause in errors.causes[:_MAX_CAUSES]
            ]
            call = "farside.clear_error()" if executor.is_default else "Executor.clear_error()"
            known[key] = self._known.get(key) or {"causes": causes, "call": call, **self._damage(stopped)}
        self._known = known
        return list(known.values())

    def forget(self) -> None:
        self._known = {}

    def _damage(self, stopped: Iterable[Epoch]) -> dict[str, Any]:
        """An epoch that has stopped keeps in its log the ops that did not run, until the error is cleared."""
        fates: dict[str, Counter[tuple[str, str]]] = {"discarded": Counter(), "lost": Counter()}
        for epoch in stopped:
            log = epoch.log[:]
            for op_id, definition, code, offset in zip(*(log[n::4] for n in range(4)), strict=True):
                if definition.counted and op_id > epoch.good and (fate := epoch.state_of(op_id)) in fates:
                    fates[fate][site_of(code, offset), definition.name] += 1
        return {
            fate: {
                "count": ops.total(),
                "rows": [(self._lines.number(site), op, count) for (site, op), count in ops.most_common(_MAX_ROWS)],
            }
            for fate, ops in fates.items()
        }
