"""A free-threaded Python is refused, by the version string through which it declares itself."""

import subprocess
import sys

import pytest

CASES = [
    ("import farside", "ImportError: "),
    ("from farside_server import Server", "ImportError: "),
    ("from farside_server.cli import main; main()", "farside: error: "),
]


@pytest.mark.parametrize("build", ["3.13.1 experimental free-threading build", "3.14.7 free-threading build"])
@pytest.mark.parametrize(("program", "prefix"), CASES)
def test_clients_and_workers_refuse_it(build, program, prefix):
    program = f"import sys; sys.version = '{build} (main) [GCC]'; {program}"
    result = subprocess.run([sys.executable, "-c", program, "worker"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"{prefix}Farside relies on the GIL")
