import dataclasses
import json
from functools import reduce
from pathlib import Path

import pytest

from farside.core.config.server_def import ServerDef
from farside.core.device_spec import DeviceSpec
from farside.core.errors import InvalidArgumentError

NAMES = json.loads((Path(__file__).parents[1] / "data" / "device_names.json").read_text())


@pytest.mark.parametrize(("name", "canonical"), NAMES["valid"].items())
def test_names_read_as_tensorflow_reads_them(name, canonical):
    assert str(DeviceSpec.parse(name)) == canonical
    assert DeviceSpec.parse(canonical) == DeviceSpec.parse(name)


@pytest.mark.parametrize(
    "name", [*NAMES["invalid"], *NAMES["invalid_though_tensorflow_parses_it"], "/task:0/task:1", "/task:" + "9" * 5000]
)
def test_bad_names_are_refused_with_an_example(name):
    with pytest.raises(InvalidArgumentError, match=r"is not a device name.*'/job:worker/task:0"):
        DeviceSpec.parse(name)


@pytest.mark.parametrize("job", ["x:y", "worker:task:0", "worker:", ":"])
def test_a_job_name_holds_no_colon(job):
    with pytest.raises(InvalidArgumentError, match=r"is not a device name.*holds a colon"):
        DeviceSpec.parse(f"/job:{job}")
    for arguments in [({job: "a:1"},), ({"w": "a:1"}, job)]:
        with pytest.raises(InvalidArgumentError, match=r"cannot be part of a device name.*':'"):
            ServerDef(*arguments)


@pytest.mark.parametrize("case", NAMES["merge"])
def test_scopes_merge_field_by_field(case):
    assert str(reduce(DeviceSpec.merge, map(DeviceSpec.parse, case["scopes"]))) == case["result"]


@pytest.mark.parametrize("job", ["my-job.2", "2nd", "cpu", "task", "two words", "rechenknecht-ü"])
def test_every_job_of_a_cluster_has_a_name(job):
    (name,) = ServerDef({job: "localhost:1"}).cluster
    assert DeviceSpec.parse(f"/job:{name}/task:0") == DeviceSpec(job=job, task=0)


def test_open_fields_match_anything_and_zero_is_not_open():
    full = DeviceSpec.parse("/job:ps/replica:0/task:1/device:CPU:2")
    names = ["", "/job:*", "/job:ps", "cpu", "/task:1/cpu:2", "/task:0", "cpu:0", "gpu", "/job:p", "/replica:1"]
    assert [name for name in names if DeviceSpec.parse(name).matches(full)] == names[:5]


def test_specs_are_frozen_keys():
    assert {DeviceSpec.parse("cpu:0"): 1}[DeviceSpec(device_type="CPU", device_index=0)] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        DeviceSpec().job = "ps"


def test_a_name_must_be_a_string():
    with pytest.raises(TypeError, match="not list"):
        DeviceSpec.parse(["cpu"])
