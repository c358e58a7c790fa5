"""Certificates for workers on loopback."""

from __future__ import annotations

from pathlib import Path

import trustme


def issue(folder: Path) -> tuple[Path, Path, Path]:
    """The files of a new authority, of a certificate for 127.0.0.1 that it signed, and of that certificate's key."""
    ca, cert, key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    return ca, cert, key
