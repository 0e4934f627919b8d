"""Reads and writes keys and certificates in PEM, and names the files in which a party keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from moose_runtime.errors import ConfigurationError

AUTHORITY, AUTHORITY_KEY, CERTIFICATE, KEY = "ca.pem", "ca.key", "cert.pem", "key.pem"
TRUSTED = "trusted"  # a subfolder, in which NAME.pem is the authority of NAME

_PEM = serialization.Encoding.PEM


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"{path}: {error.strerror}. `moose init` or `moose certs` makes these.") from None


def read_certificates(path: Path) -> list[x509.Certificate]:
    return parse_certificates(_read(path), str(path))


def parse_certificates(data: bytes, source: str) -> list[x509.Certificate]:
    """Return the certificates in PEM text, of which there is at least one. An error names `source`."""
    try:
        certificates = x509.load_pem_x509_certificates(data)
        for each in certificates:
            _ = each.extensions, each.issuer, each.subject  # which are parsed only when they are first used
    except Exception:  # the parser has a class of its own for each of many oddities
        raise ConfigurationError(f"{source} does not hold a PEM certificate.") from None
    return certificates


def read_key(path: Path) -> PrivateKeyTypes:
    try:
        return serialization.load_pem_private_key(_read(path), None)
    except TypeError:
        raise ConfigurationError(
            f"{path} is encrypted, and there is nobody to ask for its password. `openssl pkey` decrypts it."
        ) from None
    except UnsupportedAlgorithm as error:
        raise ConfigurationError(f"{path} holds a key that TLS cannot use: {error}") from None
    except ValueError:
        raise ConfigurationError(f"{path} does not hold a PEM private key.") from None


def of_certificates(certificates: Sequence[x509.Certificate]) -> bytes:
    """Write certificates out afresh, since gRPC reads no file that starts with a byte order mark."""
    return b"".join(each.public_bytes(_PEM) for each in certificates)


def of_key(key: PrivateKeyTypes) -> bytes:
    """Return a private key as PEM, without a password."""
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
