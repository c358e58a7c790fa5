import subprocess
import sys


def test_the_demo_computes_fails_and_recovers(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "farside_server", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    story = ["weights match NumPy", "OutOfRangeError", "demo.py:", "predictions match NumPy"]
    places = [done.stdout.index(words) for words in story]
    assert places == sorted(places)
