"""Opening channels to workers, and telling apart the ways in which a call can break."""

from __future__ import annotations

import copy
import re

import grpc

from farside.core.errors import (
    FailedPreconditionError,
    FarsideError,
    ResourceExhaustedError,
    UnauthenticatedError,
)
from farside.transport.credentials import TLS, TOKEN_KEY, read_pem, system_roots, token_bytes
from farside.transport.faults import Broken, Fault
from farside.transport.grpc.options import Options, channel_options
from farside.transport.terms import caller_terms, data_port_setting

SERVICE = "farside.Worker"


def diagnose(error: Exception) -> Broken | FarsideError:
    """What a failed call means: `Broken` if another try may work, else the error to give the user."""
    if not isinstance(error, grpc.Call):
        return Broken(Fault.OTHER, str(error))
    # The error is the call itself, so its traceback is a cycle. That would keep a tensor alive, and leave gRPC's
    # finalisers to run on a user's thread, where they swallow Ctrl-C.
    error.__traceback__ = None
    code, details = error.code(), error.details() or ""
    if code is grpc.StatusCode.UNAUTHENTICATED:
        return UnauthenticatedError(details)
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return ResourceExhaustedError(details)
    if code is grpc.StatusCode.ABORTED:
        return Broken(Fault.CROWDED, details)
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return FailedPreconditionError("it is a gRPC server, but not a Farside worker; check the address")
    if re.search("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate", details):
        return UnauthenticatedError(f"its TLS certificate is not trusted; check tls=TLS(ca=, server_name=): {details}")
    if re.search("connection refused", details, re.IGNORECASE):
        return Broken(Fault.REFUSED, "connection refused")
    if re.search("ping timeout|keepalive", details, re.IGNORECASE):
        return Broken(Fault.SILENT, "no answer to pings")
    if "timed out before receiving SETTINGS" in details:
        return Broken(Fault.OTHER, "it takes a connection but does not answer; it may be frozen")
    reason = details.rpartition("last error: ")[2][:300] or code.name.lower()
    if "last error" in details and re.search("socket closed|reset by peer|end of tcp|ssl|tls", reason, re.IGNORECASE):
        reason += "; if it is running, check that both sides use TLS or neither, and any client certificate"
    return Broken(Fault.OTHER, reason)


class Dialer:
    """The credentials and the patience with which this process calls workers."""

    def __init__(
        self, token: str | None, tls: TLS | None, heartbeat_timeout: float, data_port: int | str | None = None
    ) -> None:
        """`data_port` is a worker's own setting. By default it is the environment's."""
        self.heartbeat_timeout = heartbeat_timeout
        secret = token_bytes(token)
        self.metadata = () if secret is None else ((TOKEN_KEY, secret),)
        self._credentials: grpc.ChannelCredentials | None = None
        self._options: Options = []
        roots = None
        if tls is not None:
            ca, cert, key = read_pem(tls)
            roots = ca or system_roots()
            self._credentials = grpc.ssl_channel_credentials(roots, key, cert)
            if tls.server_name:
                self._options = [("grpc.ssl_target_name_override", tls.server_name)]
        self.terms = caller_terms(data_port_setting() if data_port is None else data_port, tls, roots)

    def with_heartbeat(self, heartbeat_timeout: float) -> Dialer:
        dialer = copy.copy(self)
        dialer.heartbeat_timeout = heartbeat_timeout
        return dialer

    def with_token(self, token: bytes) -> Dialer:
        dialer = copy.copy(self)
        dialer.metadata = ((TOKEN_KEY, token),)
        return dialer

    def channel(self, address: str) -> grpc.Channel:
        target = f"dns:///{address}"  # so that a host named "unix" is a host
        options = channel_options(self.heartbeat_timeout) + self._options
        if self._credentials is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, self._credentials, options)
