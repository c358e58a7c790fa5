"""No container engine, Kubernetes or systemd runs here. These check each file, and run the command that is in it."""

import base64
import json
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from kubernetes_validate import ValidationError, validate
from support.doc_blocks import ROOT, block, run, run_python, run_shell
from support.machines import running, says

import farside as far

DEPLOY = ROOT / "deploy"
KUBERNETES_VERSION = "1.35"


@pytest.fixture
def token(tmp_path):
    """A folder that stands for the repository's root, after the manual's first command."""
    (tmp_path / "deploy").symlink_to(DEPLOY)
    run_shell(block("deploy.md", "openssl rand"), tmp_path)
    return (tmp_path / "token").read_text().strip()


@pytest.fixture
def serve(cleanup, tmp_path):
    def serve(machine, command, **env):
        log = tmp_path / f"{machine.name}.log"
        return cleanup.enter_context(running([*machine.prefix, *command], log, ready=says(log, "listening on"), **env))

    return serve


def check_serves(address, token, process):
    with far.connect(address, token=token, device="/job:worker"):
        assert int(far.sum(far.arange(4))) == 6
    with pytest.raises(far.errors.UnauthenticatedError):
        far.connect(address)
    process.terminate()
    assert process.wait(60) == 0


def ports_of(machine):
    return sorted(int(address.rpartition(":")[2]) for address in machine.listening())


def instructions(name):
    return re.findall(rf"^{name} (.*)$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)


def test_the_dockerfile_copies_all_that_a_build_needs(tmp_path):
    admitted = re.findall(r"^!(.*)$", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    for *sources, target in [line.split() for line in instructions("COPY") if "--from" not in line]:
        for source in sources:
            assert source in admitted
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, tmp_path / target)
    run([sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index", "."], tmp_path)
    (wheel,) = tmp_path.glob("farside-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"farside/__init__.py", "farside_server/cli/commands.py", "farside_protos/worker_pb2.py"} < set(
            archive.namelist()
        )


def test_the_images_command_serves_the_exposed_port(network, serve, token):
    command = [word for name in ("ENTRYPOINT", "CMD") for word in json.loads(*instructions(name))]
    ports, container = [int(port) for port in str.split(*instructions("EXPOSE"))], network.machine("container")
    process = serve(container, command, FARSIDE_TOKEN=token)
    assert ports_of(container) == ports
    assert all(f"--publish {port}:{port}" in block("deploy.md", "docker run") for port in ports)
    check_serves(f"container:{ports[0]}", token, process)


@pytest.fixture
def applied(token, tmp_path):
    """What the manual's commands hand to kubectl, by kind."""
    kubectl = 'kubectl() { test "$1 $2" = "apply -f"; echo ---; cat "$3"; }\n'
    return {
        each["kind"]: each for each in yaml.safe_load_all(run_shell(kubectl + block("deploy.md", "kubectl"), tmp_path))
    }


def test_the_manifests_match_the_schema_and_each_other(applied):
    assert set(applied) == {"Secret", "Service", "StatefulSet"}
    for manifest in applied.values():
        validate(manifest, KUBERNETES_VERSION, strict=True)
    service, stateful_set = applied["Service"], applied["StatefulSet"]
    pod = stateful_set["spec"]["template"]
    assert service["spec"]["clusterIP"] == "None"
    assert stateful_set["spec"]["serviceName"] == service["metadata"]["name"]
    assert service["spec"]["selector"] == stateful_set["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert pod["spec"]["volumes"][0]["secret"]["secretName"] == applied["Secret"]["metadata"]["name"]
    assert f"-t {pod['spec']['containers'][0]['image']} " in block("deploy.md", "docker build")

    pod["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(ValidationError):
        validate(stateful_set, KUBERNETES_VERSION, strict=True)


def test_the_pods_answer_their_probes_and_the_manuals_client(applied, network, serve, token):
    name, spec = applied["StatefulSet"]["metadata"]["name"], applied["StatefulSet"]["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    mount = Path(container["volumeMounts"][0]["mountPath"])
    assert mount.is_relative_to("/run")  # which is the tests' own
    mount.mkdir(exist_ok=True)
    for key, value in applied["Secret"]["data"].items():
        (mount / key).write_bytes(base64.b64decode(value, validate=True))
    arguments = [word.replace("$(CPUS)", container["resources"]["requests"]["cpu"]) for word in container["args"]]
    for index in range(spec["replicas"]):
        pod = network.machine(f"{name}-{index}.{spec['serviceName']}")
        serve(pod, [*json.loads(*instructions("ENTRYPOINT")), *arguments])
        assert ports_of(pod) == [port["containerPort"] for port in container["ports"]]
        assert ports_of(pod) == [port["port"] for port in applied["Service"]["spec"]["ports"]]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            target = f"{pod.address}:{container[probe]['grpc']['port']}"
            with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
            assert reply.status == reply.SERVING
    assert run_python(block("deploy.md", "import farside"), FARSIDE_TOKEN=token) == "[0 1 2 3]\n"


@pytest.fixture
def unit():
    text = (DEPLOY / "systemd/farside-worker.service").read_text()
    return text.replace("/opt/farside/bin", str(Path(sys.executable).parent))


def test_systemd_finds_no_fault_in_the_unit(sealed, unit, tmp_path):
    (tmp_path / "farside-worker.service").write_text(unit)
    assert "farside" not in run_shell("systemd-analyze verify ./farside-worker.service 2>&1", tmp_path)


@pytest.mark.parametrize("flags", ["the unit's", "the manual's"])
def test_the_units_command_serves(unit, flags, network, serve, token, tmp_path):
    settings = dict(re.findall(r"^(\w+)=(.*)$", unit, re.MULTILINE))
    assert settings["LoadCredential"].removeprefix("token:") in block("deploy.md", "systemctl")
    line = shlex.split(settings["Environment"])[0] if flags == "the unit's" else block("deploy.md", "FARSIDE_FLAGS")
    name, value = line.replace(f"/var/lib/{settings['StateDirectory']}", str(tmp_path)).split("=", 1)
    env = {name: value, "CREDENTIALS_DIRECTORY": str(tmp_path)}
    machine = network.machine("node-a")
    process = serve(machine, ["sh", "-c", f"exec {settings['ExecStart']}"], **env)
    assert ports_of(machine) == [2222, 3222]
    check_serves("node-a:2222", token, process)
