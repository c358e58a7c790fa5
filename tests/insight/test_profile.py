import gzip
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.harness import W0, W1, in_thread

import farside as far
from farside.insight.clocks import Reading, converter, read_clock
from farside.insight.spans import CLIENT, Kind, Span
from farside.insight.summary import summarize
from farside_protos import insight_pb2
from farside_protos.worker_pb2 import Query
from farside_server import Server
from farside_server.insight import queries as insight


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


@pytest.fixture
def trace(tmp_path):
    """Gives the spans of a saved profile, in order, each with its track's name."""

    def load(profile, name=None):
        profile.save(tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
        spans = [
            {**e, **e["args"], "track": tracks[e["pid"], e["tid"]], "end": e["ts"] + e["dur"]}
            for e in events
            if e["ph"] == "X"
        ]
        for one, following in itertools.pairwise(spans):
            assert one["ts"] >= 0 and one["dur"] >= 0
            assert one["track"] != following["track"] or one["end"] <= following["ts"] + 1e-6
        return sorted((span for span in spans if name in (None, span["name"])), key=lambda span: span["ts"])

    return load


def test_each_op_has_its_device_shapes_and_line(context, trace):
    a, b = far.ones((3, 4), device=W0), far.ones((4, 2), device=W0)
    with far.profile() as p:
        product, first = a @ b, here()
        for _ in range(50):
            product, second = product + product, here()
    far.negative(product)
    ops = [(s["name"], s["track"], s["shapes"], s["call_site"]) for s in trace(p) if s["cat"] == "op"]
    assert ops == [("matmul", W0, [[3, 4], [4, 2]], first)] + 50 * [("add", W0, [[3, 2], [3, 2]], second)]
    assert re.search(
        rf"^add +/job:worker/task:0/device:CPU:0 +50 .*\(3, 2\), \(3, 2\) .*:{second.rpartition(':')[2]}$",
        p.summary(),
        re.M,
    )
    assert trace(p, "matmul")[0]["output_shapes"] == [[3, 2]]
    assert {span["name"] for span in trace(p) if span["cat"] == "wait"} <= {"wait for issued ops"}
    assert repr(p.summary()) == p.summary()
    assert "and 1 more" in p.summary(limit=1)
    assert "51 ops" in repr(p)


@pytest.mark.parametrize("size", [4, 1 << 20], ids=["inline", "chunked"])
def test_each_transfer_has_its_bytes_and_line(context, trace, size):
    with far.profile() as p:
        x, up = far.asarray(np.ones(size), device=W0), here()
        y, across = x.to_device(W1), here()
        _, down = y.numpy(), here()
    moved = [(s["name"], s["bytes"], s["shapes"], s["call_site"]) for s in trace(p) if "bytes" in s]
    names = ["upload", "send to /job:worker/replica:0/task:1", "download"]
    assert sorted(moved) == sorted((n, 8 * size, [[size]], at) for n, at in zip(names, [up, across, down], strict=True))
    assert [(s["shapes"], s["call_site"]) for s in trace(p, "receive") if s["track"] == W1] == [([[size]], across)]


def test_workers_and_the_client_share_a_clock(pair, gate, trace):
    held = gate()
    with far.profile() as p:
        y = far.negative(held(far.ones(2, device=W0)).to_device(W1))
        held.wait_until_entered()
        with pytest.raises(TimeoutError):
            y.wait(timeout=0.2)
        held.open()
        _, line = y.numpy(), here()
    (blocked,), (later,), (download,) = (trace(p, name) for name in ("test.gate", "negative", "download"))
    first, last = trace(p, "wait for a tensor")
    slack = 50_000  # microseconds, for the error of a clock reading on a loaded machine
    assert blocked["ts"] - slack < first["ts"] and first["end"] < blocked["end"] + slack
    assert blocked["end"] - slack < later["ts"] < last["end"] + slack
    assert later["ts"] - slack < download["ts"]
    assert last["call_site"] == line
    assert re.search(rf"Waiting for.*\na tensor .*:{first['call_site'].rpartition(':')[2]}\n", p.summary())


def test_threads_that_wait_together_share_the_time():
    waits = [Span(Kind.WAIT, "wait for a tensor", CLIENT, thread, 0, 1, "a.py:1") for thread in "ab"]
    assert summarize(waits, 2, [], None).splitlines()[-1].split() == ["a", "tensor", "2", "2", "s", "50%", "a.py:1"]


def test_clocks_are_matched_by_the_fastest_round_trip(monkeypatch):
    ours, theirs = iter([0, 9, 10, 12, 20, 27, 30, 35, 40, 44]), iter([1008, 1011, 1021, 1034, 1041])
    with monkeypatch.context() as patch:
        patch.setattr("farside.insight.clocks.time", type("Clock", (), {"perf_counter": ours.__next__}))
        assert read_clock(theirs.__next__) == Reading(1011, -1000, 1)
    assert converter(Reading(0, 100, 2), Reading(10, 103, 2))(5) == 106.5  # one offset fits both
    assert converter(Reading(0, 100, 0.1), Reading(10, 101, 0.1))(5) == 105.5  # the clocks drift


def test_a_failed_op_is_shown_and_its_error_is_left_to_raise(pair, trace):
    x = far.ones(2, device=W0)
    with far.profile() as p:
        _, line = far.execute("test.fail", x, message="injected"), here()
    assert [(s["failed"], s["call_site"]) for s in trace(p, "test.fail")] == [(True, line)]
    assert "test.fail (failed)" in p.summary()
    with pytest.raises(IndexError, match="injected"):
        far.wait()
    far.clear_error()


def test_executors_that_overlap_on_a_device_get_a_row_each(pair, gate, trace):
    gates = [gate(), gate()]
    with far.profile() as p:
        gates[0](far.ones(1, device=W0))
        in_thread(lambda: gates[1](far.ones(1, device=W0))).result()
        for held in gates:
            held.wait_until_entered()
        gate.open_all()
    assert {span["track"] for span in trace(p, "test.gate")} == {W0, f"{W0} (2)"}


def test_earlier_ops_are_left_out(pair, gate, trace):
    held = gate()
    x = held(far.ones(1, device=W0))
    held.wait_until_entered()
    far.negative(x)
    with far.profile() as p:
        held.open()
        far.exp(x)
    assert [span["name"] for span in trace(p) if span["cat"] == "op"] == ["exp"]


def test_a_timeout_keeps_what_has_run(pair, gate, trace):
    held = gate()
    with pytest.raises(far.errors.DeadlineExceededError), far.profile(timeout=0) as p:
        held(far.ones(1, device=W0))
        held.wait_until_entered()
    assert len(trace(p, "ones")) == 1
    assert "had not finished" in p.summary()


def test_an_exception_passes_through_and_the_profile_is_kept(context, trace):
    with pytest.raises(KeyError), far.profile() as p:
        far.ones(1, device=W0)
        raise KeyError
    assert len(trace(p, "ones")) == 1


def test_contexts_and_tasks_may_come_and_go_inside(cluster, trace):
    first, second = cluster.cluster["worker"].values()
    with far.profile() as p, far.connect(first, token=cluster.token) as context:
        far.ones(1, device=W0)
        context.update([first, second])
        far.ones(1, device=W1)
    assert {span["track"] for span in trace(p, "ones")} == {W0, W1}


def test_a_lost_worker_is_named_and_the_others_are_kept(fleet, trace):
    workers = fleet.workers(2)
    fleet.connect(*workers)
    with far.profile() as p:
        far.ones(1, device=W0), far.ones(1, device=W1)
        far.wait()
        workers[1].kill()
    assert [span["track"] for span in trace(p, "ones")] == [W0]
    assert "Events of /job:worker/replica:0/task:1 are missing" in p.summary()


def test_a_long_profile_is_paged_and_says_what_it_dropped(monkeypatch, trace):
    monkeypatch.setattr(insight, "MAX_EVENTS", 1000)
    monkeypatch.setattr(insight, "_PAGE_EVENTS", 64)
    with Server(listen="127.0.0.1:0") as server, far.connect(server.target) as context:
        x = far.ones(1, device=W0)
        far.wait()
        with far.profile() as p:
            for _ in range(1500):
                x, line = x + x, here()
        assert [span["call_site"] for span in trace(p, "add")] == [line] * 1000
        assert "The first 500 events of /job:worker/replica:0/task:0 were dropped" in p.summary()

        assert context.check_alive(W0)  # and afterwards nothing is recorded, on either side
        assert [session.services.events for session in server._worker.sessions()] == [None]
        services = context._state.executors.services
        assert services.archive is None and not services.on_transfer
        assert not far.core.waiting.WAIT_OBSERVERS


def test_misuse_is_explained(tmp_path):
    with far.profile() as p:
        with pytest.raises(far.errors.FailedPreconditionError, match="block has ended"):
            p.summary()
        with pytest.raises(far.errors.FailedPreconditionError, match="already"), far.profile():
            pass
    with pytest.raises(far.errors.FailedPreconditionError, match="records once"), p:
        pass
    with pytest.raises(ValueError, match="limit"):
        p.summary(limit=0)
    with pytest.raises(far.errors.FarsideError, match="cannot save"):
        p.save(tmp_path)
    assert "Nothing ran on a worker" in p.summary()
    p.save(tmp_path / "new" / "empty.json.gz")
    assert json.loads(gzip.decompress((tmp_path / "new" / "empty.json.gz").read_bytes()))["traceEvents"] == []


def test_a_bad_request_fails_that_client_alone(cluster, context):
    x = far.ones(1, device=W0)
    with far.connect(cluster) as other:
        link, deadline = other._state.find_worker(W0), other._state.lifetime.deadline(20)
        for kind in (insight_pb2.InsightRequest.READ, 99):
            reply = link.query(Query.INSIGHT, deadline, insight_pb2.InsightRequest(kind=kind).SerializeToString())
            assert insight_pb2.InsightReply.FromString(reply.payload).HasField("failure")
        with pytest.raises(far.errors.UnavailableError, match="could not accept"):
            link.query(Query.INSIGHT, deadline, b"\xff")
    assert float(x[0]) == 1


def test_the_example_runs(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "profile_two_workers.py"
    output = subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)
    assert len(re.findall(r"^matmul +/job:worker/task:[01]/device:CPU:0 +4 ", output, re.M)) == 2
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_small_tensors_that_travel_together_share_one_track(context, trace):
    with far.profile() as p:
        for _ in range(200):
            far.ones(2, device=W0).to_device(W1)
    sends = trace(p, "send to /job:worker/replica:0/task:1")
    assert [span["track"] for span in sends] == ["/job:worker/replica:0/task:0 sends"] * 200
