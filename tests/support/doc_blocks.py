"""The code blocks of the manual, and running them as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language=r"\w*"):
    """The fenced blocks of a page, which is a name in docs/ or an absolute path."""
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def block(page, containing):
    """The one fenced block of a page that has this text in it."""
    (found,) = [text for text in blocks(page) if containing in text]
    return found


def activated(**more):
    """The environment of a shell in which this interpreter's virtual environment is active."""
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **more}


def run(command, cwd=None, **env):
    result = subprocess.run(
        command, cwd=cwd, env=activated(**env), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=150
    )
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def run_shell(script, cwd=None, **env):
    return run(["bash", "-euo", "pipefail", "-c", script], cwd, **env)


def run_python(source, cwd=None, **env):
    return run([sys.executable, "-c", source], cwd, **env)
