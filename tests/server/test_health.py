"""Standard health checking and reflection, called as other gRPC tools call them."""

import contextlib
import signal
import threading

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from support.harness import W0, eventually

import farside as far
from farside_server import Server
from farside_server.rpc import health

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def dial(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def check(channel, service=""):
    try:
        return HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=20).status
    except grpc.RpcError as error:
        return error.code()


@pytest.fixture
def channel(cluster):
    with dial(cluster.cluster["worker"][0]) as channel:
        yield channel


def test_health_needs_no_token(channel):
    assert check(channel) == check(channel, "farside.Worker") == SERVING
    assert check(channel, "other") is grpc.StatusCode.NOT_FOUND
    watch = HealthStub(channel).Watch(HealthCheckRequest(service="other"))
    assert next(watch).status == HealthCheckResponse.SERVICE_UNKNOWN
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"\xff")
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_a_draining_worker_is_not_serving(fleet, gate):
    worker, held = fleet.worker("--drain-timeout", 30), gate()
    context = fleet.connect(worker)
    held(far.ones(1, device=W0))
    held.wait_until_entered()
    with dial(worker.address) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(watch).status == SERVING
        worker.process.send_signal(signal.SIGTERM)
        assert next(watch).status == check(channel) == check(channel, "farside.Worker") == NOT_SERVING
        held.open()
        context.wait()
        assert worker.process.wait(20) == 0  # the open watch does not keep it


def test_a_watcher_hears_of_a_stop_with_nothing_to_drain():
    with Server(listen="127.0.0.1:0") as server, dial(server.target) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(watch).status == SERVING
        server.stop()
        assert next(watch).status == NOT_SERVING


def test_watches_are_capped_and_starve_nothing():
    with Server(listen="127.0.0.1:0", max_clients=1) as server, dial(server.target) as channel:

        def watch():
            call = HealthStub(channel).Watch(HealthCheckRequest())
            with contextlib.suppress(grpc.RpcError):
                next(call)
                return call
            assert call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED

        watches = [watch() for _ in range(health.MAX_WATCHES + 5)]
        assert sum(call is not None for call in watches) == health.MAX_WATCHES
        assert check(channel) == SERVING
        with far.connect(server.target):
            assert float(far.sum(far.ones(3, device=W0))) == 3
        watches[0].cancel()
        eventually(watch, "a seat to come free")


def test_calls_that_send_no_request_hold_nothing_for_long(monkeypatch):
    monkeypatch.setattr(health, "_ASKING_SECONDS", 0)
    done = threading.Event()
    with Server(listen="127.0.0.1:0", token="secret") as server, dial(server.target) as channel:

        def silent(method):
            return channel.stream_unary(method).future(iter(lambda: done.wait() and None, None))

        try:
            for method in ("/farside.Worker/Deliver", "/farside.Worker/Get", "/farside.Insight/Describe"):
                assert silent(method).code() is grpc.StatusCode.UNAUTHENTICATED
            call = silent("/grpc.health.v1.Health/Check")
            eventually(lambda: check(channel) == SERVING and call.done(), "the silent call to make way")
        finally:
            done.set()


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_lists_the_services_only_with_the_token(cluster, channel, version):
    method = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
    request = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
    assert method(iter([request])).code() is grpc.StatusCode.UNAUTHENTICATED
    (data,) = method(iter([request]), metadata=[("farside-token-bin", cluster.token.encode())])
    names = {
        item.name for item in reflection_pb2.ServerReflectionResponse.FromString(data).list_services_response.service
    }
    assert names >= {"farside.Worker", "farside.Insight", "grpc.health.v1.Health"}


def test_reflection_describes_every_service_that_it_lists():
    with Server(listen="127.0.0.1:0") as server, dial(server.target) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = DescriptorPool(database)
        methods = {name: set(pool.FindServiceByName(name).methods_by_name) for name in database.get_services()}
    assert methods["farside.Worker"] == {"Session", "Deliver", "Put", "Get", "Admit"}
    assert methods["farside.Insight"] == {"Describe"}
