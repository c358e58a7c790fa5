"""Every gRPC setting, each with its reason."""

from __future__ import annotations

import os
from typing import TypeAlias

from farside.core.wire.protocol import MAX_MESSAGE_BYTES

Options: TypeAlias = list[tuple[str, int | str]]

# A worker pings its callers too. Dropping a connection is harmless, since it is resumed, and it starts the lease.
_SERVER_PING_MS = 2000
_SERVER_PING_TIMEOUT_MS = 8000


def _common(ping_ms: int, timeout_ms: int) -> Options:
    """HTTP/2's frame and window sizes keep their defaults, since what limits the rate is a copy at each end."""
    return [
        # The default is 4 MiB. Larger tensors go in chunks, so nothing needs more than this.
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # Bookkeeping for a debugging service that Farside does not offer, paid for on every message.
        ("grpc.enable_channelz", 0),
        # Liveness is judged by HTTP/2 pings, which gRPC answers in C even while a kernel holds the GIL. With any of
        # these five left out, a frozen peer goes unnoticed for about a minute.
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
    ]


def channel_options(heartbeat_timeout: float) -> Options:
    timeout_ms = max(1, int(min(heartbeat_timeout, 1e6) * 1000))
    return [
        *_common(max(10, min(1000, timeout_ms // 4)), timeout_ms),
        # By default the pause between attempts grows to two minutes, and channels share that state.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.use_local_subchannel_pool", 1),
        # Despite its name, this is how long a handshake may take. A frozen peer accepts connections and stays silent.
        ("grpc.min_reconnect_backoff_ms", max(100, timeout_ms)),
        # Farside resumes by itself. gRPC's retries would also report a message as sent before there is a connection.
        ("grpc.enable_retries", 0),
        # `http_proxy` and its kin would capture even 127.0.0.1, and with it the token.
        ("grpc.enable_http_proxy", int(os.environ.get("FARSIDE_USE_PROXY") == "1")),
        # Nor should a DNS record be able to configure the channel.
        ("grpc.service_config_disable_resolution", 1),
    ]


def server_options() -> Options:
    return [
        *_common(_SERVER_PING_MS, _SERVER_PING_TIMEOUT_MS),
        # By default a call that Python has not picked up in 30 s is cancelled, as it is while a kernel holds the GIL.
        ("grpc.server_max_unrequested_time_in_server", 7 * 24 * 3600),
        # By default two servers can bind one port, and split the clients between them.
        ("grpc.so_reuseport", 0),
        # By default a server hangs up on a client that pings often.
        ("grpc.http2.min_ping_interval_without_data_ms", 5),
        ("grpc.http2.max_ping_strikes", 0),
    ]
