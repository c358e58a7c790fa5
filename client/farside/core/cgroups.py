"""The control groups that limit this process."""

from __future__ import annotations

from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def folders(controller: str) -> list[Path]:
    """This process's cgroup for `controller` and those above it, innermost first. Empty where there are no cgroups.

    Only folders that exist are given: a container may be told its path on the host, and see its own group at the top.
    """
    try:
        lines = MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
    groups = {name: path for _, names, path in (line.split(":", 2) for line in lines) for name in names.split(",")}
    # Version 1 mounts each controller apart, or links its name to a shared mount. Version 2 is the line with no name.
    mount = controller if controller in groups else ""
    if mount not in groups:
        return []
    group = Path(groups[mount].lstrip("/"))
    if ".." in group.parts:  # outside this cgroup namespace, so none of the visible groups holds this process
        return []
    return [folder for part in (group, *group.parents) if (folder := ROOT / mount / part).is_dir()]
