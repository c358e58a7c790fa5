import time
from pathlib import Path

import pytest
from support.harness import eventually


class Door:
    """Holds a function on a worker until it is opened. It travels by value."""

    def __init__(self, path):
        self.path = str(path)

    def __call__(self, value=None):
        Path(f"{self.path}.entered").touch()
        while not Path(self.path).exists():
            time.sleep(0.002)
        return value

    def wait_until_entered(self):
        eventually(Path(f"{self.path}.entered").exists, "a function to reach the door")

    def open(self):
        Path(self.path).touch()


@pytest.fixture
def door(tmp_path):
    doors = []

    def make():
        doors.append(Door(tmp_path / f"door{len(doors)}"))
        return doors[-1]

    yield make
    for own in doors:
        own.open()


@pytest.fixture
def daemons(fleet):
    """Starts workers that run code, and connects to them."""

    def start(count, *flags):
        workers = fleet.workers(count, "--allow-code", *flags, FARSIDE_TOKEN="secret")
        return fleet.connect(*workers, token="secret"), workers

    return start
