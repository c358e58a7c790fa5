"""The commands and their flags. NumPy is imported only inside a command, once the size of the BLAS pool is known."""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from farside.core import cores
from farside.core.config.worker_options import LAUNCH_OPTIONS, WORKER_OPTIONS
from farside.core.system import check_can_serve
from farside_server.cli import daemon
from farside_server.cli.flag_types import flags_for, seconds
from farside_server.cli.forking import fork_workers
from farside_server.cli.imports import deferred

_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_NEEDED_TO_SERVE = ("encodings.idna", "grpc._server", "threadpoolctl")  # each forked worker would import these
_FILE = click.Path(exists=True, dir_okay=False)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="farside", prog_name="farside")
def farside() -> None:
    """Drive arrays on many machines from one Python process."""


@farside.command()
@click.option("--server-def", metavar="FILE", help="A ServerDef in binary, text or JSON form.")
@click.option("--cluster", metavar="FILE_OR_JSON", help="A cluster file (JSON, YAML or TOML), or the JSON itself.")
@click.option("--job", metavar="NAME", help="This worker's job.")
@click.option("--task", metavar="N", help="This worker's index in its job.")
@click.option("--listen", metavar="HOST:PORT", help="The address to bind; port 0 picks a free one.")
@flags_for(WORKER_OPTIONS)
@click.option("--token-file", metavar="FILE", help="Holds the token that clients must show; or set FARSIDE_TOKEN.")
@click.option("--tls-cert", type=_FILE, help="This worker's certificate chain, in PEM.")
@click.option("--tls-key", type=_FILE, help="The certificate's private key, in PEM.")
@click.option("--tls-ca", type=_FILE, help="The authority to trust for peers, in PEM.")
@click.option("--tls-server-name", metavar="NAME", help="The name in the peers' certificates, if not their host.")
@click.option("--tls-require-client-cert", is_flag=True, help="Admit only clients certified by --tls-ca.")
@click.option(
    "--drain-timeout",
    type=seconds,
    default="5",
    show_default=True,
    metavar="SECONDS",
    help="How long work may go on after SIGTERM.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="What to log on standard error.",
)
@click.option("--interface", hidden=True)
@click.option("--launched", is_flag=True, hidden=True)
@click.option("--die-with-parent", is_flag=True, hidden=True)
@click.option("--fork", type=(int, int), multiple=True, hidden=True)
def worker(drain_timeout: float, log_level: str, launched: bool, die_with_parent: bool, **flags: Any) -> None:
    """Run a worker until SIGTERM or Ctrl-C.

    Give it --server-def, or --cluster with --job and --task, or TF_CONFIG in the environment. With only --listen, it
    takes its name from each client's cluster.
    """
    check_can_serve()
    if die_with_parent:
        daemon.die_with_parent()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", stream=sys.stderr)
    logging.getLogger("farside").setLevel(log_level.upper())
    if flags["threads"] is not None:
        os.environ.update(dict.fromkeys(_BLAS_VARIABLES, str(flags["threads"])))
    elif (quota := cores.usable_cores()) < cores.visible_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))  # each library reads this unless its own variable is set
    # gRPC's own log lines repeat, less clearly, what the worker reports.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE" if log_level != "debug" else "INFO")

    if flags["fork"]:
        _import_server(*_NEEDED_TO_SERVE)
        fork_workers(flags["fork"])
    with daemon.Daemon(drain_timeout, launched=launched, parent_kills=die_with_parent) as process:
        _import_server()
        from farside_server.cli.interfaces import on_interface
        from farside_server.cli.worker_flags import server_arguments
        from farside_server.server import Server

        if flags["interface"] is not None:
            flags["listen"] = on_interface(flags["interface"], flags["listen"])
        process.serve(Server(**server_arguments(flags, process.launcher_token)))


def _import_server(*others: str) -> None:
    gc.disable()  # imports make many objects and no garbage
    with deferred("asyncio", "grpc.aio"):  # with the `ssl` that they load, they are most of gRPC's import
        importlib.import_module("grpc")
    for module in ("cli.interfaces", "cli.worker_flags", "server"):
        importlib.import_module(f"farside_server.{module}")
    for module in others:
        with contextlib.suppress(ImportError):  # gRPC may rename its own
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


@farside.command()
@click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    default=2,
    show_default=True,
    metavar="N",
    help="How many workers to run.",
)
@click.option(
    "--cluster-file",
    type=click.Path(dir_okay=False),
    default="cluster.json",
    show_default=True,
    help="The file to write for clients. The token goes beside it.",
)
@flags_for({name: option for name, option in LAUNCH_OPTIONS.items() if name != "allow_code"})
@click.option("--allow-code/--no-allow-code", default=True, show_default=True, help=LAUNCH_OPTIONS["allow_code"].help)
def up(workers: int, cluster_file: str, **options: Any) -> None:
    """Run workers on this machine until Ctrl-C, with a cluster file for other processes.

    The flags that `farside worker` also has apply to each worker.
    """
    check_can_serve()
    from farside_server.cli.up import run

    run(workers, cluster_file, options)


def _cluster_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Those that name a cluster to look at, and the credentials for it."""
    flag = click.option
    flags = [
        flag("--cluster", "--server-def", metavar="CLUSTER", help="A cluster file, its JSON, or one HOST:PORT."),
        flag("--timeout", type=seconds, default="2", show_default=True, metavar="SECONDS", help="For a silent task."),
        flag("--token-file", metavar="FILE", help="Holds the token; by default the cluster file's, or FARSIDE_TOKEN."),
        flag("--tls-ca", type=_FILE, help="The authority that signed the workers' certificates, in PEM."),
        flag("--tls-cert", type=_FILE, help="A client certificate chain, in PEM."),
        flag("--tls-key", type=_FILE, help="The certificate's private key, in PEM."),
        flag("--tls-server-name", metavar="NAME", help="The name in the workers' certificates, if not their host."),
    ]
    for add in reversed(flags):
        command = add(command)
    return command


@farside.command()
@_cluster_flags
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C, with ops and bytes a second.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line each time.")
@click.option("--interval", type=seconds, default="1", show_default=True, metavar="SECONDS", help="For --watch.")
def status(**flags: Any) -> int:
    """Show each task's state and load. Exits with 1 unless all are serving.

    Without --cluster, it reads TF_CONFIG.
    """
    from farside_server.cli.status import run

    return run(flags)


@farside.command()
@_cluster_flags
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to serve the page on.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default, any free one.")
def dashboard(**flags: Any) -> None:
    """Serve a page that shows every task, until Ctrl-C. Prints its address.

    Without --cluster, it reads TF_CONFIG.
    """
    from farside_server.cli.dashboard import run

    run(flags)


@farside.command()
def demo() -> None:
    """Compute on two local workers, then fail an op and recover."""
    from farside_server.cli.demo import run

    run()
