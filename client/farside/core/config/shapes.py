"""From a parsed document to the fields of a `ServerDef`.

A document is a list of addresses, a `{job: addresses}` table, a ClusterDef, or has a `cluster` section. Beside that
section stand TF_CONFIG's `task`, or a ServerDef's fields under their proto or JSON names.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from farside.core.config.cluster_spec import checked_job_name, located, whole_number
from farside.core.errors import InvalidArgumentError

_SAME_NAME = ("job_name", "task_index", "replica", "port", "protocol", "token_file")
_TOP_LEVEL = ("cluster", "task", "default_session_config", "cluster_device_filters", *_SAME_NAME)
_SESSION_OPTIONS = {
    "device_count": "device_count",
    "intra_op_parallelism_threads": "intra_op_threads",
    "device_filters": "device_filters",
    "allow_soft_placement": "allow_soft_placement",
    "log_device_placement": "log_device_placement",
}


def server_def_fields(document: object) -> dict[str, Any]:
    """The arguments of the `ServerDef` that `document` describes. Their values are checked there."""
    if isinstance(document, list | tuple):
        return {"cluster": {"worker": document}}
    if not isinstance(document, Mapping):
        raise InvalidArgumentError(
            f'holds {document!r:.60}, not a cluster; map jobs to addresses, like {{"worker": ["localhost:2222"]}}'
        )
    if _is_cluster_def(jobs := {key: value for key, value in document.items() if key != "token_file"}):
        document = {"cluster": jobs, "token_file": document.get("token_file")}
    section = document.get("cluster")
    if not isinstance(section, Mapping) or _is_sparse_job(section):
        return _bare_table(document)

    # TF_CONFIG carries keys for other programs. A ServerDef does not, so there an unknown key is a misspelling.
    is_message = _is_cluster_def(section)
    top = _fields(document, "the top level", _TOP_LEVEL, strict=is_message)
    fields = {name: top[name] for name in _SAME_NAME if name in top}
    fields["cluster"] = _jobs(section["job"], "cluster.job") if is_message else section
    task = _fields(top.get("task", {}), "task", ("type", "index"))
    for key, name in (("type", "job_name"), ("index", "task_index")):
        if key in task:
            if name in fields:
                raise InvalidArgumentError(f"both task.{key} and {name} are given; keep one")
            fields[name] = whole_number(task[key], "task.index") if key == "index" else task[key]
    fields.update(_session_options(top.get("default_session_config", {})))
    fields["task_filters"] = _task_filters(top.get("cluster_device_filters", {}))
    return fields


def _is_cluster_def(section: Mapping[Any, Any]) -> bool:
    jobs = section.get("job")
    return len(section) == 1 and isinstance(jobs, list) and any(isinstance(job, Mapping) for job in jobs)


def _is_sparse_job(section: Mapping[Any, Any]) -> bool:
    return bool(section) and all(str(key).strip().isdigit() and isinstance(task, str) for key, task in section.items())


def _bare_table(document: Mapping[Any, Any]) -> dict[str, Any]:
    jobs = dict(document)
    token_file = jobs.pop("token_file") if isinstance(jobs.get("token_file"), str) else None
    task = jobs.get("task")
    if (isinstance(task, Mapping) and "type" in task) or any(
        isinstance(value, Mapping) and any(isinstance(tasks, list) for tasks in value.values())
        for value in jobs.values()
    ):
        raise InvalidArgumentError(
            f"has no 'cluster' section, only {', '.join(map(repr, jobs)):.200}; put the jobs under 'cluster'"
        )
    return {"cluster": jobs, "token_file": token_file}


def _fields(section: object, where: str, known: Collection[str], *, strict: bool = False) -> dict[str, Any]:
    """The known, non-null entries of `section` under their proto names."""
    if not isinstance(section, Mapping):
        raise InvalidArgumentError(f"{where} is {section!r:.80}; write a mapping with {', '.join(known)}")
    fields: dict[str, Any] = {}
    for key, value in section.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()
        if name in fields:
            raise InvalidArgumentError(f"{where} gives {name} twice; keep one")
        if name in known:
            if value is not None:
                fields[name] = value
        elif strict:
            close = difflib.get_close_matches(name[:80], known, n=1)
            cure = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(known)}"
            raise InvalidArgumentError(f"{where} has the unknown field {key!r:.80}; {cure}")
    return fields


def _jobs(entries: object, where: str) -> dict[str, Any]:
    if not isinstance(entries, list):
        raise InvalidArgumentError(f"{where} is {entries!r:.80}; write a list of jobs, each with a name and tasks")
    jobs: dict[str, Any] = {}
    for entry in entries:
        job = _fields(entry, f"an entry of {where}", ("name", "tasks"), strict=True)
        with located(where):
            name = checked_job_name(job.get("name", ""))
        if name in jobs:
            raise InvalidArgumentError(f"{where} gives the job {name!r} twice; put all its tasks under one entry")
        jobs[name] = job.get("tasks", {})
    return jobs


def _session_options(section: object) -> dict[str, Any]:
    config = _fields(section, "default_session_config", (*_SESSION_OPTIONS, "operation_timeout_in_ms"))
    fields = {ours: config[theirs] for theirs, ours in _SESSION_OPTIONS.items() if theirs in config}
    # To TensorFlow a negative count means that ops run on the calling thread.
    if re.fullmatch(r"-[0-9]+", str(fields.get("intra_op_threads"))):
        fields["intra_op_threads"] = 1
    milliseconds = whole_number(config.get("operation_timeout_in_ms", 0), "operation_timeout_in_ms", 2**63 - 1)
    return {**fields, "operation_timeout": milliseconds / 1000 or None}


def _task_filters(section: object) -> dict[tuple[str, int], Any]:
    where = "cluster_device_filters"
    filters: dict[tuple[str, int], Any] = {}
    for job, tasks in _jobs(_fields(section, where, ("jobs",), strict=True).get("jobs", []), f"{where}.jobs").items():
        if not isinstance(tasks, Mapping):
            raise InvalidArgumentError(f"{where}: the tasks of job {job!r} are {tasks!r:.80}; map indices to filters")
        for key, task in tasks.items():
            index = whole_number(key, f"{where}: a task index of job {job!r}")
            entry = _fields(task, f"{where}: job {job!r}, task {index}", ("device_filters",), strict=True)
            filters[job, index] = entry.get("device_filters", ())
    return filters
