import json
import pickle
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from google.protobuf import json_format, text_format

from farside.core.config.server_def import ServerDef, as_server_def
from farside.core.config.syntax import MAX_BYTES
from farside.core.errors import FarsideError, InvalidArgumentError, NotFoundError
from farside.transport.credentials import read_token
from farside_protos.server_def_pb2 import ClusterDef

DATA = Path(__file__).parents[1] / "data" / "server_defs"
EXPECTED = json.loads((DATA / "expected.json").read_text())
CLUSTER = {"worker": {0: "a:1", 1: "[::1]:2"}, "ps": {5: "c:3"}}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
FORMS = {
    "json": '{"worker": ["a:1", " grpc://[::1]:2 "],\n "ps": {"5": "c:3"}}\n',
    "yaml": "# ours\nworker:\n  - a:1\n  - '[::1]:2'\nps:\n  5: c:3\n",
    "toml": '# ours\nworker = ["a:1", "[::1]:2"]\n[ps]\n5 = "c:3"\n',
    "pbtxt": 'cluster {\n job { name: "worker" tasks { value: "a:1" } tasks { key: 1 value: "[::1]:2" } }\n'
    ' job { name: "ps" tasks { key: 5 value: "c:3" } }\n}\n',
}
ONE_JOB = 'cluster { job { name: "w" tasks { value: "a:1" } } }\n'
ONE_JOB_JSON = '"cluster": {"job": [{"name": "w", "tasks": {"0": "a:1"}}]}'


@pytest.fixture
def load(tmp_path):
    def write_and_load(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return ServerDef.load(tmp_path / name)

    return write_and_load


@pytest.mark.parametrize("suffix", ["pb", "pbtxt", "json"])
@pytest.mark.parametrize("name", EXPECTED)
def test_files_that_tensorflow_wrote(load, name, suffix):
    path, expected = DATA / f"{name}.{suffix}", EXPECTED[name]
    loaded = ServerDef.load(path)
    assert json.loads(json.dumps(loaded.cluster)) == expected["cluster"]
    assert (loaded.job_name, loaded.task_index) == (expected["job"], expected["task"])
    assert (loaded.port, loaded.protocol) == (expected["port"], expected["protocol"])
    assert loaded.device_count == expected["device_count"]
    for job, tasks in loaded.cluster.items():
        for index in tasks:
            filters = expected["device_filters"].get(job, {}).get(str(index), [])
            assert list(map(str, loaded.filters_for(job, index))) == filters
    assert load("no_suffix", path.read_bytes()) == loaded == pickle.loads(pickle.dumps(loaded))


@pytest.mark.parametrize("suffix", ["pb", "pbtxt", "json"])
def test_session_options_and_the_port_override(suffix):
    loaded = ServerDef.load(DATA / f"session_config.{suffix}")
    assert (loaded.intra_op_threads, loaded.operation_timeout) == (1, 5.0)
    assert (loaded.allow_soft_placement, loaded.log_device_placement) == (True, False)
    assert ServerDef.load(DATA / f"port_override.{suffix}").own_address() == "127.0.0.1:3333"


@pytest.mark.parametrize("first_field", [b"\x0a\x00", b"\x18\x00"])
def test_a_binary_message_that_begins_as_utf_16_does(load, first_field):
    content = (DATA / "worker_ps.pb").read_bytes()
    assert load("c.pb", first_field + content) == load("c.pb", content)


def test_utf_16_that_is_also_a_valid_binary_message(load):
    assert load("c.yaml", "\nb: b:2\n".encode("utf-16-le")).cluster == {"b": {0: "b:2"}}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("token", ["x", "xy", "s\xe9cret \u0436"])
def test_a_token_file_in_every_encoding(tmp_path, token, encoding):
    (tmp_path / "token").write_bytes(token.encode(encoding))
    assert read_token(tmp_path / "token") == token


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("suffix", FORMS)
def test_every_syntax_in_every_encoding(load, suffix, encoding):
    content = FORMS[suffix].replace("\n", " \r\n").encode(encoding)
    assert load(f"c.{suffix}", content).cluster == CLUSTER
    assert load("c.conf", content).cluster == CLUSTER


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "c.pbtxt",
            ONE_JOB + 'default_session_config { gpu_options { x: "}" y { z: 1 } } log_device_placement: true }',
        ),
        ("c.json", "{" + ONE_JOB_JSON + ', "defaultSessionConfig": {"gpuOptions": {}, "logDevicePlacement": true}}'),
        ("c.yaml", "cluster: {w: [a:1]}\ndefault_session_config: {gpu_options: {}, log_device_placement: yes}"),
    ],
)
def test_other_session_options_are_skipped(load, name, content):
    assert load(name, content) == ServerDef({"w": "a:1"}, log_device_placement=True)


@pytest.mark.parametrize("job", ["worker", "ps", "job", "cluster"])  # the bytes of "ps" are also a valid message
def test_a_bare_cluster_def(load, job):
    message = ClusterDef(job=[{"name": job, "tasks": {0: "node-a:2222", 3: "node-b:2222"}}])
    forms = {
        "pbtxt": f"# cluster\n\n{text_format.MessageToString(message)}",
        "txtpb": text_format.MessageToString(message, as_one_line=True, pointy_brackets=True),
        "json": json_format.MessageToJson(message),
        "pb": message.SerializeToString(),
    }
    for suffix, content in forms.items():
        expected = ServerDef({job: {0: "node-a:2222", 3: "node-b:2222"}})
        assert load(f"c.{suffix}", content) == load("no_suffix", content) == expected


def test_tf_config(monkeypatch):
    config = {"cluster": CLUSTER, "task": {"type": "ps", "index": "5", "trial": 1}, "environment": "cloud", "job": {}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert as_server_def(None).own_address() == "c:3"
    monkeypatch.setenv("TF_CONFIG", json.dumps({**config, "task": {"type": "evaluator", "index": 0}}))
    with pytest.raises(InvalidArgumentError, match=r"^TF_CONFIG: .*no job 'evaluator'.*'worker', 'ps'"):
        as_server_def(None).own_address()
    assert as_server_def(None).cluster == CLUSTER
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": CLUSTER}))
    assert as_server_def(None).job_name is None
    monkeypatch.delenv("TF_CONFIG")
    with pytest.raises(InvalidArgumentError, match="TF_CONFIG is not set"):
        as_server_def(None)


@pytest.mark.parametrize("job", ["cluster", "job", "task", "port", "no", "010", "null"])
def test_a_job_may_have_a_name_that_means_something_else(load, job):
    for tasks in ("[a:1]", "{0: a:1}"):
        assert load("c.yaml", f"{job}: {tasks}").cluster == {job: {0: "a:1"}}
        assert load("c.yaml", f"cluster:\n  {job}: {tasks}").cluster == {job: {0: "a:1"}}


def test_yaml_anchors_and_merges(load):
    text = "base: &base {w: [a:1], ps: [a:2]}\ncluster:\n  <<: *base\n  ps: {010: a:3}\n"
    assert load("c.yaml", text).cluster == {"w": {0: "a:1"}, "ps": {10: "a:3"}}


@pytest.mark.parametrize("text", ["w: [a:1]", "cluster: {w: [a:1]}", "job: [{name: w, tasks: {0: a:1}}]"])
def test_token_file_is_relative_to_the_cluster_file(load, tmp_path, text):
    assert load("c.yaml", f"token_file: secret\n{text}") == ServerDef({"w": "a:1"}, token_file=tmp_path / "secret")


def test_every_form_that_connect_takes(tmp_path):
    path = tmp_path / "c.json"
    path.write_text('["a:1"]')
    table = {"worker": {0: "a:1"}}
    forms = ["a:1", "grpc://a:1", ["a:1"], ("a:1",), {"worker": "a:1"}, {"cluster": table}, json.dumps(table)]
    for form in [*forms, path, str(path), ServerDef(table), SimpleNamespace(cluster=table)]:
        assert as_server_def(form) == ServerDef(table)
    assert as_server_def("[::1]:2").cluster == {"worker": {0: "[::1]:2"}}
    assert as_server_def(["a:0", "a:0"]).cluster == {"worker": {0: "a:0", 1: "a:0"}}
    with pytest.raises(NotFoundError, match=r"missing\.yaml"):
        as_server_def("missing.yaml")
    with pytest.raises(InvalidArgumentError, match=r"neither a file nor an address.*no port"):
        as_server_def("localhost")
    with pytest.raises(InvalidArgumentError, match="give the path of a file"):
        as_server_def(tmp_path)
    with pytest.raises(TypeError, match="2 is not a cluster"):
        as_server_def(2)


def test_a_task_without_filters_takes_the_session_configs():
    loaded = ServerDef(CLUSTER, device_filters=["/job:ps"], task_filters={("ps", 5): ["/task:1"]})
    assert [str(*loaded.filters_for(*task)) for task in [("ps", 5), ("worker", 0)]] == ["/task:1", "/job:ps"]


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
MISTAKES = [
    ("json", '{"w": ["a:1", "b"]}', "job 'w', task 1: .*no port"),
    ("json", '{"w": ["localhost:1"], "ps": ["127.0.0.1:1"]}', "/job:w/task:0 and /job:ps/task:0 have the same"),
    ("json", '{"w": {"-1": "a:1"}}', "index of job 'w' is negative"),
    ("json", '{"w": {"1": "a:1", "01": "a:2"}}', "task 1 twice"),
    ("json", '{"w": ["a:1"], "w": ["a:2"]}', "'w' is given twice"),
    ("json", '{"w": ["::1:2222"]}', "without brackets"),
    ("json", '{"w":\n ["a:1"', "not valid JSON: line 2"),
    ("json", '{"w": 2}', "job 'w' is 2"),
    ("json", '{"a/b": ["a:1"]}', "cannot be part of a device name"),
    ("json", '{"w": []}', "no tasks"),
    ("json", " \n", "is empty"),
    ("json", b'{"\xe9": ["a:1"]}', "save the file as UTF-8"),
    ("json", '{"clutser": {"w": ["a:1"]}}', "no 'cluster' section"),
    ("json", '{"cluster": {"w": ["a:1"]}, "task": {"type": "w", "index": -1}}', "task.index is negative"),
    ("json", '{"cluster": {"w": ["a:1"]}, "task": {"type": "w", "index": true}}', "task.index is True"),
    ("json", '{"cluster": {"w": ["a:1"]}, "task": {"type": "w", "index": 1}}', "no task 1; .*tasks: 0"),
    ("json", '{"cluster": {"w": ["a:1"]}}', "no job is named.*'w'"),
    ("json", "{" + ONE_JOB_JSON + ', "taskIdnex": 1}', "'taskIdnex'; did you mean 'task_index'"),
    ("json", "[" * 100_000, "nested more than"),
    ("json", "[" * 40 + "]" * 40, "nested more than"),
    ("json", " " * (MAX_BYTES + 1), "over the limit"),
    ("yaml", "w: [a:1]\nw: [a:2]", "'w' is given twice"),
    ("yaml", "w:\n  - [::1]:2222", "line 2.*quotes"),
    ("yaml", "w: [a:1]\n---\nps: [a:2]", "several YAML documents"),
    ("yaml", "w: &w [*w]", "no finished anchor"),
    ("yaml", ALIAS_BOMB, "fewer YAML aliases"),
    ("yaml", "[" * 100_000, "nest(ed more than|ing depth)"),
    ("yaml", "[" * 40 + "]" * 40, "nested more than"),
    ("toml", 'w = ["a:1"]\nw = ["a:2"]\n', "not valid TOML.*line 2"),
    ("toml", "w = " + "[" * 100_000, "nested more than"),
    ("toml", "a." * 100_000 + "a = 1", "nested more than"),
    ("pbtxt", ONE_JOB + "default_session_config { a: 1 }\ntask_idnex: 1", "line 3.*task_idnex"),
    ("pbtxt", ONE_JOB.replace("value", "valeu"), "valeu"),
    ("pbtxt", ONE_JOB.replace("tasks", 'tasks { value: "a:2" } tasks'), "same key"),
    ("pbtxt", 'job { name: "w" tasks { value: "a:1" } tasks { value: "a:2" } }', "have the same key"),
    ("pbtxt", 'job { name: "w" tasks { value: "a:1" } }\njob_name: "w"', "ClusterDef text: line 2.*job_name"),
    ("pbtxt", ONE_JOB + 'protocol: "grpc+verbs"', "use 'grpc'"),
    ("pbtxt", ONE_JOB + "port: 70000", "port is too large"),
    ("pbtxt", ONE_JOB + 'default_session_config { device_filters: "ps" }', "device_filters: 'ps' is not a device"),
    ("pbtxt", ONE_JOB + 'cluster_device_filters { jobs { name: "x" tasks {} } }', "filters: .*no job 'x'"),
    ("pbtxt", "default_session_config {" + "a {" * 100_000, "nested more than"),
    ("pb", (DATA / "single.pb").read_bytes()[:20], "binary ServerDef"),
]


@pytest.mark.parametrize(("suffix", "content", "complaint"), MISTAKES, ids=[case[2] for case in MISTAKES])
def test_a_mistake_gets_one_line_with_the_file_and_a_cure(load, tmp_path, suffix, content, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint) as caught:
        load(f"c.{suffix}", content).own_address()
    (line,) = str(caught.value).splitlines()
    assert line.startswith(f"{tmp_path}/c.{suffix}: ")
    assert "; " in line


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_damaged_files_load_or_get_one_line(load):
    rng = random.Random(0)
    samples = [(path.suffix, path.read_bytes()) for path in sorted(DATA.glob("[ds]e*_*"))]
    samples += [(f".{suffix}", text.encode()) for suffix, text in FORMS.items()]
    refused = 0
    for _ in range(1500):
        suffix, data = rng.choice(samples)
        at = rng.randrange(len(data))
        patch = rng.choice([rng.randbytes(1), b"", *(bytes([mark]) for mark in b"{}[]\"':,-*&\\\n9")])
        try:
            load(f"c{suffix}", data[:at] + patch + data[at + rng.randrange(6) :])
        except FarsideError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 0 < refused < 1500


def test_parsers_are_imported_only_when_needed():
    code = "import sys, farside.core.config.server_def; print({'yaml', 'grpc', 'google.protobuf'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
