"""Tokens and TLS settings. Nothing here imports gRPC."""

from __future__ import annotations

import contextlib
import glob
import json
import os
from dataclasses import dataclass
from pathlib import Path

from farside.core.errors import InvalidArgumentError

TOKEN_KEY = "farside-token-bin"
_MAX_TOKEN_BYTES = 4096


@dataclass(frozen=True)
class TLS:
    """The PEM files for TLS.

    On a client, `ca` verifies the workers (by default the system's roots do), and `cert` and `key` are needed only for
    mutual TLS. On a worker, `cert` and `key` identify it, to its peers too, and `ca` verifies those peers and, with
    `require_client_cert`, every caller. `server_name` is the name to expect in certificates instead of the address's.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    require_client_cert: bool = False
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("a TLS certificate and its key go together; give both or neither")
        if self.require_client_cert and self.ca is None:
            raise InvalidArgumentError("requiring client certificates needs a CA to verify them with")


def read_pem(tls: TLS) -> tuple[bytes | None, bytes | None, bytes | None]:
    """The CA, certificate and key. They are checked here, since gRPC would only log that something is wrong."""
    import ssl

    if not isinstance(tls, TLS):
        raise InvalidArgumentError(f"tls is a farside.TLS(ca=..., cert=..., key=...), not {type(tls).__name__}")
    ca, cert, key = (None if path is None else _read(path, "TLS file") for path in (tls.ca, tls.cert, tls.key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if tls.ca is not None:
            context.load_verify_locations(os.path.expanduser(tls.ca))
    except ssl.SSLError:
        raise InvalidArgumentError(f"{tls.ca} holds no PEM certificate") from None
    try:
        if tls.cert is not None and tls.key is not None:
            context.load_cert_chain(os.path.expanduser(tls.cert), os.path.expanduser(tls.key), password="")
    except ssl.SSLError:
        raise InvalidArgumentError(
            f"{tls.cert} and {tls.key} are not a PEM certificate and its unencrypted key"
        ) from None
    return ca, cert, key


def system_roots() -> bytes | None:
    """The authorities that Python's `ssl` trusts by default, in PEM.

    None leaves it to gRPC, which reads the file that its own variable names, or else the bundle that it ships.
    """
    import ssl

    if os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
        return None
    # A context lists the authorities in Windows' stores and in OpenSSL's file, but not those in its folders, nor a
    # server's own certificate that the file pins.
    listed = ssl.create_default_context().get_ca_certs(binary_form=True)
    roots = [ssl.DER_cert_to_PEM_cert(certificate).encode() for certificate in listed]
    paths = ssl.get_default_verify_paths()
    files = [paths.cafile] if paths.cafile else []
    for folder in filter(None, os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(os.pathsep)):
        files += glob.glob(os.path.join(glob.escape(folder), "[0-9a-f]" * 8 + ".[0-9]*"))
    for file in files:
        with contextlib.suppress(OSError):
            roots.append(Path(file).read_bytes())
    pem = b"\n".join(dict.fromkeys(roots))
    if b"CERTIFICATE-----" in pem:
        return pem
    if named := [name for name in (paths.openssl_cafile_env, paths.openssl_capath_env) if name in os.environ]:
        raise InvalidArgumentError(
            f"found no certificate through {' or '.join(named)}; correct that, or give TLS a CA with ca= or --tls-ca"
        )
    return None


def _read(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(1 << 22)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the {what} {path}: {error.strerror}") from None


def read_token(path: str | os.PathLike[str]) -> str:
    data = _read(path, "token file")
    try:
        token = data.decode(json.detect_encoding(data)).strip()
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"the token file {path} is not text; make one with `openssl rand -hex 32`") from None
    if not token:
        raise InvalidArgumentError(f"the token file {path} is empty; make one with `openssl rand -hex 32`")
    return token


def default_token(token_file: str | None) -> str | None:
    """The token where none is given: a cluster file's, or else the environment's."""
    return read_token(token_file) if token_file else os.environ.get("FARSIDE_TOKEN")


def token_bytes(token: str | None) -> bytes | None:
    """The token as it is sent and compared. An empty one is none."""
    if token is not None and not isinstance(token, str):
        raise InvalidArgumentError(f"a token is a string, not {type(token).__name__}")
    data = (token or "").strip().encode(errors="surrogateescape")
    if len(data) > _MAX_TOKEN_BYTES:
        raise InvalidArgumentError(f"a token has at most {_MAX_TOKEN_BYTES} bytes, not {len(data)}")
    return data or None
