"""How a context shows itself. It uses only what the client knows already, so it never waits and never raises."""

from __future__ import annotations

import html
from collections import Counter

from farside.runtime.context.state import ContextState
from farside.runtime.workers.worker import RemoteWorker

_HEADINGS = ("Task", "Address", "State", "Version", "Devices")
_MAX_TEXT_ROWS = 16


def _row(worker: RemoteWorker) -> tuple[str, ...]:
    kinds = Counter(device.kind for device in worker.welcome.devices)
    state = "down" if worker.status.outage else worker.status.state.name.lower()
    devices = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    return worker.task, worker.address, state, worker.welcome.version, devices


def _title(context: ContextState) -> str:
    tasks, devices, down = (
        len(context.roster.workers),
        len(context.devices),
        sum(bool(worker.status.outage) for worker in context.roster.workers),
    )
    return (
        f"Context of {tasks} task{'s' * (tasks != 1)}{f' ({down} down)' * bool(down)} "
        f"with {devices} device{'s' * (devices != 1)}"
    )


def as_text(context: ContextState) -> str:
    if context.lifetime.closed is not None:
        return "<Context, closed>"
    workers = context.roster.workers
    shown = {
        *sorted(workers, key=lambda worker: not worker.status.outage)[:_MAX_TEXT_ROWS]
    }  # those that are down before others
    rows = [_row(worker) for worker in workers if worker in shown]
    lines = [f"{task} at {address}: {state}, {devices}" for task, address, state, _, devices in rows]
    if len(workers) > len(rows):
        lines.append(f"and {len(workers) - len(rows)} more")
    return "\n  ".join([f"<{_title(context)}", *lines]) + ">"


def as_html(context: ContextState) -> str:
    if context.lifetime.closed is not None:
        return "<p><strong>Context</strong>, closed</p>"

    def line(tag: str, cells: tuple[str, ...]) -> str:
        return "".join(["<tr>", *(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells), "</tr>"])

    body = "".join(line("td", _row(worker)) for worker in context.roster.workers)
    head = line("th", _HEADINGS)
    return f"<p><strong>{_title(context)}</strong></p><table><thead>{head}</thead><tbody>{body}</tbody></table>"
