"""The command line of `make bench`."""

from __future__ import annotations

import json
import re
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import click

from benchmarks.job import Figure, Job
from benchmarks.runner import sandbox
from benchmarks.runner.catalog import PEERS, WORKLOADS
from benchmarks.runner.environments import ROOT, python_for
from benchmarks.runner.report import number, report
from benchmarks.runner.results import Outcome, Results, describe_setting, load

_CHART = ROOT / "docs" / "images" / "benchmarks.svg"
_GROUPS = {
    group: [name for name, workload in WORKLOADS.items() if workload.group == group]
    for group in ("table", "mesh", "own", "pytorch", "rest")
}
_HELP = "\n\n".join(f"{group}: {', '.join(names)}." for group, names in _GROUPS.items()) + "\n\nOn its own: soak."


@click.command(epilog=_HELP, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.argument("names", nargs=-1, metavar="[WORKLOAD|GROUP]...", type=click.Choice([*_GROUPS, *WORKLOADS]))
@click.option("--peers", metavar="A,B", default=",".join(PEERS), show_default=True, help="Run only these.")
@click.option("--quick", is_flag=True, help="Small sizes and no repeats, to see that everything works.")
@click.option("--soak-seconds", type=click.FloatRange(min=1), help="The soak's length.  [default: 300, or 20 if quick]")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="For the data, and for the soak's faults.")
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown. The group mesh always does.")
@click.option("--chart", is_flag=True, help="Draw docs/images/benchmarks.svg. A whole run of the table always does.")
@click.option(
    "--load",
    "saved",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run nothing, and report this results.json. If repeated, later files win.",
)
def main(
    names: tuple[str, ...],
    peers: str,
    quick: bool,
    soak_seconds: float | None,
    seed: int,
    markdown: bool,
    chart: bool,
    saved: tuple[Path, ...],
) -> None:
    """Run workloads, by default the table, and say which targets are reached. Exits with 1 if a job fails."""
    if saved:
        results = _load(saved)
    else:
        seconds = soak_seconds or (20 if quick else 300)
        jobs = [(name, Job(peer, quick, seconds, seed)) for name, peer in _chosen(names or ("table",), peers)]
        results = _run_all(jobs, quick)
        done = {(outcome.workload, outcome.peer) for outcome in results.outcomes if not outcome.failure}
        chart = chart or (not quick and done >= set(_chosen(("table",), ",".join(PEERS))))
    click.echo(report(results, markdown or "mesh" in names))
    if chart:
        _draw(results)
    sys.exit(1 if results.failed else 0)


def _chosen(names: tuple[str, ...], peers: str) -> list[tuple[str, str]]:
    wanted = peers.lower().replace(",", " ").split()
    if unknown := [peer for peer in wanted if peer not in PEERS]:
        raise click.UsageError(f"there is no peer {unknown[0]!r}; choose from {', '.join(PEERS)}")
    workloads = dict.fromkeys(workload for name in names for workload in _GROUPS.get(name, [name]))
    if jobs := [(name, peer) for name in workloads for peer in WORKLOADS[name].peers if peer in wanted]:
        return jobs
    raise click.UsageError(f"none of these peers runs {', '.join(names)}; leave out --peers")


def _run_all(jobs: list[tuple[str, Job]], quick: bool) -> Results:
    if obstacle := sandbox.obstacle():
        raise click.ClickException(
            f"cannot isolate the jobs: {obstacle}. The benchmarks need Linux with util-linux and iproute2, "
            "and either root or unprivileged user namespaces."
        )
    folder = ROOT / "benchmarks" / "results" / time.strftime("%Y%m%d-%H%M%S")
    folder.mkdir(parents=True, exist_ok=True)
    results = Results(describe_setting(), quick)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for index, (name, job) in enumerate(jobs, 1):
            outcome = _run(name, job, folder)
            results.outcomes.append(outcome)
            results.save(folder / "results.json")
            first = "".join(f"{f.name}: {number(f.value)} {f.unit}" for f in outcome.figures[:1])
            said = f"FAILED: {outcome.failure}" if outcome.failure else first
            click.echo(f"[{index}/{len(jobs)}] {name} on {job.peer}, {outcome.seconds:.0f} s. {said}", err=True)
    except KeyboardInterrupt:
        results.outcomes.append(Outcome(name, job.peer, [], 0, "interrupted"))
    click.echo(f"Results and logs are in {folder}\n", err=True)
    return results


def _run(name: str, job: Job, folder: Path) -> Outcome:
    try:
        python = python_for(job.peer)
    except subprocess.CalledProcessError:
        return Outcome(name, job.peer, [], 0, "its environment could not be made; pip's message is above")
    log, lines = folder / f"{name}.{job.peer}.log", folder / f"{name}.{job.peer}.jsonl"
    lines.write_text("")
    limit = WORKLOADS[name].hung_seconds + (job.soak_seconds if name == "soak" else 0)
    arguments = [WORKLOADS[name].function, json.dumps(asdict(job)), str(lines), str(limit)]
    began = time.monotonic()
    failure = sandbox.run([python, "-m", "benchmarks.job", *arguments], log, limit)
    if failure:
        text = log.read_text(errors="replace").strip()
        cause = next(iter(re.findall(r"^[\w.]+Error\b.*", text, re.MULTILINE)), text.rpartition("\n")[2])
        failure = f"{failure}; {log.name} says: {cause[:200]}"
    figures = [Figure(**json.loads(line)) for line in lines.read_text().splitlines()]
    lines.unlink()
    return Outcome(name, job.peer, figures, time.monotonic() - began, failure)


def _load(paths: tuple[Path, ...]) -> Results:
    try:
        return load(paths)
    except (ValueError, KeyError, TypeError) as error:
        raise click.UsageError(f"--load takes the results.json of an earlier run ({error!r})") from None


def _draw(results: Results) -> None:
    from benchmarks.runner.chart import draw

    if results.quick:
        raise click.ClickException("a quick run is not drawn, because its sizes are not those that the chart names")
    try:
        draw(results, _CHART)
    except ValueError as error:
        raise click.ClickException(f"nothing to draw: {error}") from None
    click.echo(f"Drew {_CHART}", err=True)
