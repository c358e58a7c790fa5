"""Tests that need other programs or large packages. `make test-integration` runs them through `./sealed`."""

import contextlib
import os

import pytest
from support.machines import Network, note_what_is_running

pytest.register_assert_rewrite("support.launch_contract")


@pytest.fixture(scope="session")
def sealed():
    """For tests that start servers or change the network, which must never do so on the machine itself."""
    if os.environ.get("FARSIDE_TESTS_SEALED") != "1":
        pytest.fail("run this test with `make test-integration`, which gives it namespaces of its own", pytrace=False)


@pytest.fixture(autouse=True)
def _bystanders(request):
    if "sealed" in request.fixturenames:
        note_what_is_running()


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def network(sealed, tmp_path, cleanup):
    return Network(tmp_path, cleanup)


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}\nOnly an integration test marked `cuda` or `model` may be skipped."


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not any(map(item.get_closest_marker, ("cuda", "model"))):
        _fail_if_skipped(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _fail_if_skipped(report)
    return report
