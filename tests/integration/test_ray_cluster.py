import contextlib
import sys
import time

import psutil
import pytest
from support.doc_blocks import block, run, run_python, run_shell
from support.harness import W0, W1, eventually
from support.launch_contract import Contract, check_transfers, nothing_is_left, worker_at, workers
from support.machines import running, says

import farside as far

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TMPDIR": "/run",  # private to the tests, and short enough for the name of a socket
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 << 20),
    "RAY_memory_monitor_refresh_ms": "0",  # or a busy machine gets actors killed
}


@pytest.fixture(scope="module")
def ray(sealed, tmp_path_factory):
    assert run(["ip", "-brief", "link", "show", "up"]).split()[::4] == ["lo"]
    before = set(psutil.process_iter())
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**ENVIRONMENT, "HOME": str(home)}.items():
            patch.setenv(name, value)
        import ray

        try:
            run_shell(block("ray.md", "ray start"))
            yield ray
        finally:
            ray.shutdown()
            # `ray start` leaves its daemons to process 1, and so they are all that is new here.
            for process in set(psutil.process_iter()) - before:
                with contextlib.suppress(psutil.NoSuchProcess):  # one's death ends others
                    process.kill()


@pytest.fixture
def launch(ray):
    yield lambda jobs, **options: far.RayCluster(jobs, **{"num_cpus": 0.5, **options})
    nothing_is_left()


class TestContract(Contract):
    @pytest.fixture
    def source(self, ray):
        return "far.RayCluster(1, {})"


def test_the_manual(ray):
    program = "import os; os.dup2(1, 2)\n" + block("ray.md", "import farside")
    lines = run_python(program).splitlines()
    assert "262144.0" in lines
    assert not [line for line in lines if "Farside" in line], "Ray complained"


def lose(tensor):
    """Wait until the client knows that the tensor went with its worker."""
    eventually(lambda: far.debug_info(tensor).state == "lost", "the tensor to be lost", 90)
    far.clear_error()


@pytest.mark.parametrize("victim", ["worker", "actor"])
def test_a_killed_worker_comes_back_at_its_address(launch, victim, capfd):
    with launch(2) as cluster, far.connect(cluster) as context:
        address = cluster.cluster["worker"][0]
        doomed, kept = far.arange(4, device=W0).wait(), far.arange(4, device=W1).wait()
        for _ in range(2):
            worker = worker_at(address)
            (worker if victim == "worker" else worker.parent()).kill()
            lose(doomed)
            eventually(lambda: context.check_alive(W0), "the worker to rejoin", 90)
            doomed = kept.to_device(W0) + 1
            assert int(far.sum(doomed)) == 10
        assert cluster.cluster["worker"][0] == address
        reason = "ended (signal 9" if victim == "worker" else "lost its Ray actor"
        shown = []
        eventually(lambda: shown.append(capfd.readouterr().err) or reason in "".join(shown), "Ray to show the reason")


def test_a_worker_moves_when_its_node_goes(launch, cleanup, tmp_path):
    def add_node(address):
        command = ["ray", "start", "--block", "--address=127.0.0.1:6379", f"--node-ip-address={address}"]
        command += ["--num-cpus=0", '--resources={"spot": 1}', "--disable-usage-stats"]
        log = tmp_path / f"{address}.log"
        return cleanup.enter_context(running(command, log, ready=says(log, "runtime started"), PYTHONUNBUFFERED="1"))

    first = add_node("127.0.0.2")
    with launch(1, num_cpus=0, actor_options={"resources": {"spot": 1}}) as cluster, far.connect(cluster) as context:
        assert cluster.cluster["worker"][0].startswith("127.0.0.2:")
        doomed = far.arange(4, device=W0).wait()
        (raylet,) = [child for child in psutil.Process(first.pid).children() if child.name() == "raylet"]
        raylet.terminate()
        lose(doomed)
        add_node("127.0.0.3")
        exec(block("ray.md", "check_alive"), {"far": far, "time": time, "context": context, "cluster": cluster})
        assert cluster.cluster["worker"][0].startswith("127.0.0.3:")
        assert int(far.sum(far.arange(4, device=W0))) == 6


def test_cpus_are_reserved_and_given_back(launch, ray):
    with launch(2, num_cpus=1) as cluster:
        check_transfers(cluster)
        with pytest.raises(far.errors.DeadlineExceededError, match=r"task:0 did not start.*'num_cpus': 1.*free"):
            launch(1, num_cpus=1, timeout=1)
        assert len(workers()) == 2
    eventually(lambda: ray.available_resources().get("CPU") == 2, "Ray to have its CPUs again")


def test_a_node_without_farside_is_explained(launch, tmp_path):
    (tmp_path / "farside.py").write_text("raise ModuleNotFoundError(\"No module named 'farside'\")")
    with pytest.raises(far.errors.UnavailableError, match="Install Farside on every Ray node"):
        launch(1, actor_options={"runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path)}}})


def test_a_wrong_actor_option_is_named(launch):
    with pytest.raises(far.errors.InvalidArgumentError, match="num_gnus"):
        launch(1, actor_options={"num_gnus": 1})


def test_leaving_ray_first_ends_the_workers_and_starts_nothing(launch, ray):
    cluster = launch(1)
    ray.shutdown()
    nothing_is_left()
    assert list(cluster.cluster["worker"]) == [0]
    assert not ray.is_initialized()
    with launch(1) as later:
        cluster.close()
        far.connect(later).close()


def test_no_ray_cluster_is_started_for_want_of_one(ray, tmp_path):
    program = "import farside as far\ntry: far.RayCluster(1)\nexcept far.errors.UnavailableError as error: print(error)"
    alone = ["unshare", "--net", "--pid", "--fork", "--mount-proc", sys.executable, "-c", program]
    assert "ray start --head" in run(alone, RAY_TMPDIR=str(tmp_path))
