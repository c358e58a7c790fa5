"""Checks a `{job: addresses}` table as people write it, and brings it to `{job: {task index: "host:port"}}`."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from farside.core.addresses import address_identity, join_address, split_address
from farside.core.errors import InvalidArgumentError

Cluster = dict[str, dict[int, str]]

_MAX_INT32 = 2**31 - 1
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


@contextlib.contextmanager
def located(where: str | None) -> Iterator[None]:
    """Put a file's or field's name in front of any complaint raised inside."""
    try:
        yield
    except InvalidArgumentError as error:
        if where is None:
            raise
        raise InvalidArgumentError(f"{where}: {error.message}") from None


def whole_number(value: Any, field: str, maximum: int = _MAX_INT32) -> int:
    """A number from 0 to `maximum`, which may be spelt as a string or as a float with no fraction."""
    if (isinstance(value, str) and _INTEGER.fullmatch(value.strip())) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidArgumentError(f"{field} is {value!r:.80}; use a whole number from 0 up")
    number = operator.index(value)
    if number < 0:
        raise InvalidArgumentError(f"{field} is negative ({number}); use a whole number from 0 up")
    if number > maximum:
        raise InvalidArgumentError(f"{field} is too large; use a whole number from 0 to {maximum}")
    return number


def checked_job_name(name: object) -> str:
    """A job's name without stray spaces. Anything goes that a device name can spell."""
    if not isinstance(name, str):
        raise InvalidArgumentError(f"the job name {name!r:.80} is not a string; put it in quotes")
    name = name.strip()
    if not name:
        raise InvalidArgumentError("a job has no name; give it one, such as 'worker'")
    if "/" in name or ":" in name or name == "*" or not name.isprintable():
        raise InvalidArgumentError(
            f"the job name {name!r:.80} cannot be part of a device name; "
            "choose one that is not '*' and has no '/', ':' or control characters"
        )
    return name


def normalise_cluster(jobs: object) -> Cluster:
    """A checked copy of `jobs`, each of which is one address, a list of them, or a mapping from task index to one."""
    if not isinstance(jobs, Mapping):
        raise InvalidArgumentError(
            f"the cluster is {jobs!r:.80}; map job names to addresses, like {{'worker': ['localhost:2222']}}"
        )
    cluster: Cluster = {}
    for key, tasks in jobs.items():
        job = checked_job_name(key)
        if job in cluster:
            raise InvalidArgumentError(f"the job {job!r} is given twice; put all its tasks under one entry")
        cluster[job] = _tasks(job, tasks)
    if not any(cluster.values()):
        raise InvalidArgumentError("the cluster has no tasks; list at least one, like {'worker': ['localhost:2222']}")
    _refuse_shared_addresses(cluster)
    return cluster


def _tasks(job: str, given: object) -> dict[int, str]:
    entries: Iterable[tuple[object, Any]]
    if isinstance(given, str):
        entries = [(0, given)]
    elif isinstance(given, Mapping):
        entries = given.items()
    elif isinstance(given, Sequence) and not isinstance(given, bytes):
        entries = enumerate(given)
    else:
        raise InvalidArgumentError(f"job {job!r} is {given!r:.80}; give it a list of addresses like ['localhost:2222']")
    tasks: dict[int, str] = {}
    for key, address in entries:
        index = whole_number(key, f"a task index of job {job!r}")
        if index in tasks:
            raise InvalidArgumentError(f"job {job!r} gives task {index} twice; give each task an index of its own")
        with located(f"job {job!r}, task {index}"):
            tasks[index] = join_address(*split_address(address))
    return dict(sorted(tasks.items()))


def _refuse_shared_addresses(cluster: Cluster) -> None:
    owners: dict[tuple[str, int], str] = {}
    for job, tasks in cluster.items():
        for index, address in tasks.items():
            host, port = address_identity(address)
            name = f"/job:{job}/task:{index}"
            # Port 0 stands for a different free port each time.
            if port and (owner := owners.setdefault((host, port), name)) != name:
                raise InvalidArgumentError(
                    f"{owner} and {name} have the same address, {address}; give each task a port of its own"
                )
