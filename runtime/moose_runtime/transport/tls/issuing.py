"""Makes authorities, and issues keys and certificates under them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from moose_runtime.errors import ConfigurationError
from moose_runtime.transport.tls import certificate_checks as checks
from moose_runtime.transport.tls import pem
from moose_runtime.transport.tls.pem import AUTHORITY, AUTHORITY_KEY, CERTIFICATE, KEY

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")  # TLS ignores case, so "Bob" could pass for "bob"
_AUTHORITY_DAYS = 3650


def check_name(name: str) -> None:
    """Refuse a name that cannot be an identity. One that passes is also safe as a file's name and as a key in TOML."""
    if not _NAME.fullmatch(name):
        raise ConfigurationError(f"{name!r:.80} cannot go in a certificate: use a-z, 0-9, '-' and '_'.")


def is_private_key(path: Path) -> bool:
    return path.name in (KEY, AUTHORITY_KEY)


def mode_of(path: Path) -> int:
    """Return the permissions for a new file. Only its owner may read a private key."""
    return 0o600 if is_private_key(path) else 0o666


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _draft(name: str, key: ec.EllipticCurvePrivateKey, days: int, is_authority: bool) -> x509.CertificateBuilder:
    """Start a certificate with the extensions that RFC 5280 asks for, as does Python's TLS from 3.13 on."""
    end = datetime.now(UTC) + timedelta(days)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # It starts an hour early, since clocks differ. With negative `days`, it must still start before it ends.
        .not_valid_before(min(end, datetime.now(UTC)) - timedelta(hours=1))
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


class Authority(NamedTuple):
    """A certificate authority with its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def new(cls) -> Authority:
        key, name = ec.generate_private_key(ec.SECP256R1()), f"moose authority {os.urandom(4).hex()}"
        draft = _draft(name, key, _AUTHORITY_DAYS, is_authority=True).issuer_name(_subject(name))
        return cls(draft.sign(key, hashes.SHA256()), key)

    @classmethod
    def read(cls, folder: Path) -> Authority | None:
        """Return the authority in a folder, or None if it has none."""
        if not (folder / AUTHORITY).exists() and not (folder / AUTHORITY_KEY).exists():
            return None
        with suppress(ValueError, TypeError):
            key = serialization.load_pem_private_key((folder / AUTHORITY_KEY).read_bytes(), None)
            certificate = x509.load_pem_x509_certificate((folder / AUTHORITY).read_bytes())
            if isinstance(key, ec.EllipticCurvePrivateKey) and key.public_key() == certificate.public_key():
                return cls(certificate, key)
        raise ConfigurationError(f"{folder} holds an authority that `moose certs` did not make.")

    def files(self, folder: Path) -> dict[Path, bytes]:
        """Return the files in which `folder` would keep this authority."""
        certificate = pem.of_certificates([self.certificate])
        return {folder / AUTHORITY_KEY: pem.of_key(self.key), folder / AUTHORITY: certificate}

    def issue(self, folder: Path, name: str, days: int) -> dict[Path, bytes]:
        """Return the files of a party's `folder`: a new key, a certificate for `name`, and that of this authority."""
        if problem := checks.authority_problem(self.certificate):
            raise ConfigurationError(f"The authority's certificate in {folder.parent} {problem}.")
        authority_id = checks.extension(self.certificate, x509.SubjectKeyIdentifier)
        authority_id = authority_id or x509.SubjectKeyIdentifier.from_public_key(self.key.public_key())
        usages = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _draft(name, key, days, is_authority=False)
            .issuer_name(self.certificate.subject)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier(authority_id.digest, None, None), critical=False)
            .add_extension(usages, critical=False)
            .sign(self.key, hashes.SHA256())
        )
        return {
            folder / KEY: pem.of_key(key),
            folder / AUTHORITY: pem.of_certificates([self.certificate]),
            folder / CERTIFICATE: pem.of_certificates([certificate]),
        }


def _write(files: dict[Path, bytes]) -> None:
    """Write the files, and create each private key so that only its owner may read it."""
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.name == AUTHORITY and path.exists() and path.read_bytes() == data:
            continue  # a running worker would trust nobody for as long as this file is being rewritten
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode_of(path)), "wb") as file:
            file.write(data)


def issue(folder: Path, names: Sequence[str], days: int = 365, renew: bool = False) -> list[str]:
    """Give each party a folder under the authority in `folder`, which is made if need be. Return the names issued."""
    for name in names:
        check_name(name)
    wanted = [name for name in dict.fromkeys(names) if renew or not (folder / name / CERTIFICATE).exists()]
    try:
        authority = Authority.read(folder)
        if authority is None:
            authority = Authority.new()
            _write(authority.files(folder))
        for name in wanted:
            _write(authority.issue(folder / name, name, days))
    except OSError as error:
        raise ConfigurationError(f"{error.filename}: {error.strerror}.") from None
    return wanted
