"""Command lines for the system's ssh, which follow the user's configuration except where it would break a worker."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Iterable, Sequence

from farside.core.errors import FailedPreconditionError, InvalidArgumentError

# Settings that suit an interactive login, and what a worker needs. Each is passed only if the configuration has
# something else, since an older ssh refuses a name that it does not know.
_REQUIRED = {
    "controlmaster": "false",  # an open master is used, but a worker's login must not become one that others rely on
    "remotecommand": "none",
    "sessiontype": "default",
    "stdinnull": "no",
    "forkafterauthentication": "no",
    "permitlocalcommand": "no",
}
# Where the configuration leaves these off, a dead machine would be waited on for hours.
_LIMITS = {"connecttimeout": "30", "serveraliveinterval": "30"}


class Login:
    """How ssh reaches `destination`, which is anything that it takes: `host`, `user@host`, `ssh://host:port`."""

    def __init__(self, destination: str, options: Sequence[str]) -> None:
        self.destination = destination
        self._options = options
        self._settings = _settings(destination, options)
        self.host = self._settings["hostname"]
        self.gateway = self._settings.get("proxyjump") or self._settings.get("proxycommand") or self.host
        self.control_path = self._settings.get("controlpath")

    def command(self, remote: Iterable[str], *options: str) -> list[str]:
        """The ssh command that runs the words of `remote`. Of two values for a setting, ssh takes the first."""
        settings = self._settings
        chosen = {name: value for name, value in _REQUIRED.items() if settings.get(name, value) != value}
        chosen |= {name: value for name, value in _LIMITS.items() if settings.get(name) in ("none", "0")}
        if settings.get("loglevel") in ("SILENT", "QUIET", "FATAL", "ERROR"):
            chosen["loglevel"] = "INFO"  # nothing is shown unless the launch fails, and then the reason is wanted
        ours = [f"-o{name}={value}" for name, value in chosen.items()]
        # There is no terminal on which to ask for a password.
        ssh = ["ssh", *options, *ours, *self._options, "-oBatchMode=yes", "-T", "-x"]
        return [*ssh, "--", self.destination, " ".join(["exec", *map(_quote, remote)])]


def _quote(word: str) -> str:
    return f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word)


def _settings(destination: str, options: Sequence[str]) -> dict[str, str]:
    """The configuration that applies to `destination`. ssh works it out without connecting."""
    try:
        result = subprocess.run(
            ["ssh", "-G", *options, "--", destination],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise FailedPreconditionError(f"cannot run ssh ({error.strerror}); install the OpenSSH client") from None
    settings = {name: value for name, _, value in (line.partition(" ") for line in result.stdout.splitlines())}
    if result.returncode or "hostname" not in settings:
        raise InvalidArgumentError(
            f"ssh does not accept the host {destination!r} with the options {list(options)}: {result.stderr.strip()}"
        )
    return settings
