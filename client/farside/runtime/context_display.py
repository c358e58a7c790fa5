"""How a context shows itself. It uses only what the client knows already, so it never waits and never raises."""

from __future__ import annotations

import html
from collections import Counter

from farside.runtime.cluster import Cluster
from farside.runtime.link import Link

_HEADINGS = ("Task", "Address", "State", "Version", "Devices")
_MAX_TEXT_ROWS = 16


def _row(link: Link) -> tuple[str, ...]:
    kinds = Counter(device.kind for device in link.welcome.devices)
    state = "down" if link.down else "draining" if link.draining else "up"
    devices = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    return link.task, link.address, state, link.welcome.version, devices


def _title(cluster: Cluster) -> str:
    tasks, devices, down = len(cluster.links), len(cluster.devices), sum(bool(link.down) for link in cluster.links)
    return (
        f"Context of {tasks} task{'s' * (tasks != 1)}{f' ({down} down)' * bool(down)} "
        f"with {devices} device{'s' * (devices != 1)}"
    )


def as_text(cluster: Cluster) -> str:
    if cluster.closed is not None:
        return "<Context, closed>"
    links = cluster.links
    shown = {*sorted(links, key=lambda link: not link.down)[:_MAX_TEXT_ROWS]}  # those that are down before others
    rows = [_row(link) for link in links if link in shown]
    lines = [f"{task} at {address}: {state}, {devices}" for task, address, state, _, devices in rows]
    if len(links) > len(rows):
        lines.append(f"and {len(links) - len(rows)} more")
    return "\n  ".join([f"<{_title(cluster)}", *lines]) + ">"


def as_html(cluster: Cluster) -> str:
    if cluster.closed is not None:
        return "<p><strong>Context</strong>, closed</p>"

    def line(tag: str, cells: tuple[str, ...]) -> str:
        return "".join(["<tr>", *(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells), "</tr>"])

    body = "".join(line("td", _row(link)) for link in cluster.links)
    head = line("th", _HEADINGS)
    return f"<p><strong>{_title(cluster)}</strong></p><table><thead>{head}</thead><tbody>{body}</tbody></table>"
