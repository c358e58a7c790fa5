"""Pickles one of each object that the public API hands out, or loads such pickles, and prints what each holds.

python -m support.stored_objects write|read FILE ADDRESS

A release writes and today's code reads, so this keeps to the public API of the oldest. ADDRESS is a worker's. The
output is JSON: `held` describes each object through its public members, `refused` has the objects that do not pickle,
and `classes` names the classes of both.
"""

import copy
import dataclasses
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import sklearn
from sklearn.decomposition import PCA

import farside as far
from farside import errors

WORKER = "/job:worker/task:0"
DATA = np.random.default_rng(0).normal(size=(20, 4))

# What to compare, by the name of a class that is neither a dataclass nor a tuple.
MEMBERS = {
    "Tensor": lambda x: (x.dtype, x.shape, x.tolist()),
    "Device": lambda x: (x.name, x.spec, x.is_local),
    "TensorSpec": lambda x: (x.shape, x.dtype, x.nbytes, x == far.TensorSpec(x.shape, x.dtype)),
    "FarsideError": lambda x: (str(x), x.args, {name: value for name, value in vars(x).items() if name[0] != "_"}),
    "Metrics": lambda x: (dict(x), str(x)),
    "Generator": lambda x: copy.deepcopy(x).normal(size=3),
    "Profile": lambda x: (repr(x), "sin" in x.summary(), _trace_events(x)),
    "Function": lambda x: x(far.asarray(DATA)),
    "GradientTape": lambda x: _gradients(x),
    "Info": lambda x: x.default_dtypes(),
    "PCA": lambda x: (x.components_, x.mean_, far.round(x.transform(far.asarray(DATA, device=x.mean_.device)) * 1e6)),
}


def describe(value):
    """Plain data that is equal for two objects that hold the same, whichever modules their classes are in."""
    kind = type(value).__name__
    for base in type(value).__mro__:
        if base.__name__ in MEMBERS:
            return [kind, describe(MEMBERS[base.__name__](value))]
    if dataclasses.is_dataclass(value):
        return [kind, {field.name: describe(getattr(value, field.name)) for field in dataclasses.fields(value)}]
    if isinstance(value, dict):
        return {repr(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [kind, *getattr(value, "_fields", ()), *map(describe, value)]
    return _effect(value) if hasattr(value, "__enter__") else repr(value)


def _effect(scope):
    with scope:
        x = far.ones(1)
        try:
            far.execute("negative", far.ones(1, device=WORKER), device=f"{WORKER}/cpu:1")
        except errors.InvalidArgumentError:
            return [x.device.name, "refuses to copy"]
    return [x.device.name, "copies"]


def _gradients(tape):
    variable = far.Variable(3.0)
    with tape:
        square = variable * variable
    return tape.gradient(square, variable), tape.gradient(square, variable)


def _tape_with_an_op():
    with far.device("/job:localhost"), far.GradientTape(persistent=True) as tape:
        x = far.asarray(3.0)
        tape.watch(x)
        x * x
    return tape


def _trace_events(profile):
    profile.save("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    return sorted((event["name"], event["ts"], event["dur"]) for event in events if event["ph"] == "X")


@far.function
def doubled(x):
    return x * 2


def _arrays():
    x = far.asarray(DATA, device=WORKER)
    square, whole = x.T @ x, far.astype(x, far.int32)
    generator = far.random.default_rng(5)
    generator.random(3)
    return {
        "tensor": x,
        "view": x[::2, 1],
        "variable": far.Variable(x),
        "dtype": far.float16,
        "finfo": far.finfo(far.float32),
        "iinfo": far.iinfo(far.int8),
        "namespace info": far.__array_namespace_info__(),
        "tensor spec": far.TensorSpec((None, 3), far.float32),
        "debug info": far.debug_info(x.wait()),
        "generator": generator,
        "eigh": far.linalg.eigh(square),
        "qr": far.linalg.qr(square),
        "slogdet": far.linalg.slogdet(square),
        "svd": far.linalg.svd(square),
        "unique_all": far.unique_all(whole),
        "unique_counts": far.unique_counts(whole),
        "unique_inverse": far.unique_inverse(whole),
        "batch norm": far.nn.fused_batch_norm(x, x[0], x[1]),
        "function": doubled,
        "graph": doubled.trace(far.TensorSpec((2,), far.float64)),
        "fitted model": PCA(2, svd_solver="full").fit(x),
    }


def _clusters(context):
    with far.profile() as profile:
        far.sin(far.ones(3, device=WORKER)).numpy()
    return {
        "server def": far.ServerDef(
            {"worker": ["127.0.0.1:1", "127.0.0.1:2"], "ps": {3: "127.0.0.1:3"}},
            "worker",
            1,
            device_count={"CPU": 2},
            device_filters=["/job:ps"],
            task_filters={("ps", 3): ["/job:worker/task:1"]},
            operation_timeout=2.5,
        ),
        "tls": far.TLS(ca="ca.pem", cert=Path("cert.pem"), key="key.pem", server_name="worker"),
        "device spec": far.DeviceSpec.parse("/job:ps/task:3/cpu:1"),
        "own device": far.asarray(1).device,
        "worker's device": context.devices()[0],
        "worker status": context.worker_status(WORKER),
        "traffic": context.traffic(),
        "metrics": context.metrics(WORKER),
        "profile": profile,
    }


def _failures(device):
    with device:
        variable = far.Variable(far.zeros(1))

    @far.function
    def update(rows):
        variable.assign_add(far.take(far.zeros(2), rows))

    with device:
        update(far.asarray([9]))
    parallel = far.clear_error()
    far.linalg.inv(far.zeros((2, 2), device=WORKER))
    report = far.clear_error()
    # Only a lost worker gives ops of unknown fate, so one is made from the class that stands beside the report's.
    issued = sys.modules[type(report).__module__].IssuedOp("add", WORKER, "train.py:7")
    # A variable on a parallel device has no one value to store.
    replica = dataclasses.replace(parallel.missed_updates[0], variable=far.Variable(DATA))
    classes = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]
    return {
        "report": report,
        "full report": dataclasses.replace(
            report, other_errors=[parallel.error], missed_updates=[far.Variable(DATA), replica], unknown_ops=[issued]
        ),
        "issued op": issued,
        "replica": replica,
        **{kind.__name__: kind("it broke", op="add", device=WORKER, call_site="train.py:7") for kind in classes},
    }


def write(file, context, parallel):
    objects = _arrays() | _clusters(context) | _failures(parallel)
    objects |= {
        "context": context,
        "executor": far.Executor(),
        "tape": far.GradientTape(persistent=True),
        "tape with an op": _tape_with_an_op(),
        "parallel device": parallel,
        "device scope": far.device(f"{WORKER}/cpu:1"),
        "policy scope": far.placement_policy("explicit"),
    }
    pickles, refused = {}, []
    for name, value in objects.items():
        try:
            pickles[name] = pickle.dumps(value)
        except (AttributeError, TypeError, pickle.PicklingError):
            refused.append(name)
    file.write_bytes(pickle.dumps(pickles))
    classes = sorted({base.__name__ for value in objects.values() for base in type(value).__mro__})
    return {"held": {name: describe(objects[name]) for name in pickles}, "refused": refused, "classes": classes}


def read(file):
    held = {}
    for name, data in pickle.loads(file.read_bytes()).items():
        try:
            held[name] = describe(pickle.loads(data))
        except Exception as error:
            held[name] = f"does not load: {error!r}"
    return {"held": held}


if __name__ == "__main__":
    action, file, address = sys.argv[1:]
    with far.connect([address]) as context, sklearn.config_context(array_api_dispatch=True):
        # A pickle has only the name of such a device, so the reader needs one too.
        parallel = far.ParallelDevice([f"{WORKER}/cpu:0", f"{WORKER}/cpu:1"])
        print(json.dumps(write(Path(file), context, parallel) if action == "write" else read(Path(file))))
