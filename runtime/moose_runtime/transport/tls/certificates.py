"""Issuing and loading certificates. A party's identity is the one DNS name in its certificate."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from moose_runtime.config import Reloading
from moose_runtime.errors import ConfigurationError, MooseError, RefusedError
from moose_runtime.transport.tls import certificate_checks as checks
from moose_runtime.transport.tls import pem

log = logging.getLogger("moose")

AUTHORITY, AUTHORITY_KEY, CERTIFICATE, KEY = "ca.pem", "ca.key", "cert.pem", "key.pem"
TRUSTED = "trusted"  # a subfolder, in which NAME.pem is the authority of NAME

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")  # TLS ignores case, so "Bob" could pass for "bob"
_PEM = serialization.Encoding.PEM
_AUTHORITY_DAYS = 3650
_NOBODY = b"no authority"  # not empty, since gRPC would then trust the system's authorities


def _keep_and_warn(old: Credentials, error: MooseError) -> Credentials:
    log.warning("%s The earlier key and certificate stay in use.", error.message)
    return old


@dataclass(frozen=True)
class Credentials:
    name: str
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)
    trusted: Mapping[str, bytes] = field(default_factory=dict)  # the authorities of those whose own is not ours
    folder: Path = Path()  # since Python's ssl takes a key only from a file

    @classmethod
    def load(cls, folder: str | os.PathLike[str], name: str | None, serves: bool = False) -> Credentials:
        """Read a party's folder, or find it in the folder above. Refuse what a handshake would fail on.

        `serves` says that the party is a worker, whose certificate must also do for a server.
        """
        folder = _own_folder(Path(folder), name)
        authorities, chain = pem.read_certificates(folder / AUTHORITY), pem.read_certificates(folder / CERTIFICATE)
        trusted = {path: pem.read_certificates(path) for path in _pem_files(folder / TRUSTED)}
        own, key = chain[0], pem.read_key(folder / KEY)
        names = _names(own)
        problem = (
            _name_problem(names, name)
            or checks.key_problem(own)
            or (f"does not match {KEY}" if key.public_key() != own.public_key() else None)
            or checks.date_problem(own)
            or checks.usage_problem(own, serves)
            or checks.issuer_problem(own, authorities, AUTHORITY)
        )
        if problem:
            raise ConfigurationError(f"The certificate in {folder} {problem}.")
        if error := checks.openssl_error(pem.of_certificates(authorities), folder / CERTIFICATE, folder / KEY):
            cause = checks.describe(error)
            if checks.is_fatal(error):
                raise ConfigurationError(f"The certificate in {folder} fails TLS's checks: {cause}.")
            log.warning("The certificate in %s works over gRPC, but not on direct links: %s.", folder, cause)
        for path, certificates in trusted.items():
            if all(problems := list(map(checks.authority_problem, certificates))):
                log.warning("%s vouches for nobody: its certificate %s.", path, problems[0])
        others = {path.stem: pem.of_certificates(certificates) for path, certificates in trusted.items()}
        return cls(
            names[0],
            pem.of_certificates(authorities),
            pem.of_certificates(chain),
            pem.of_key(key),
            others,
            folder.absolute(),
        )

    @classmethod
    def reloading(
        cls,
        folder: str | os.PathLike[str],
        name: str | None,
        instead: Callable[[Credentials, MooseError], Credentials] = _keep_and_warn,
        serves: bool = False,
    ) -> Callable[[], Credentials]:
        """Files that do not fit together, as in the middle of a renewal, leave the earlier key in use.

        Trust is always as the files now say, and a faulty or missing file vouches for nobody.
        """
        own = _own_folder(Path(folder), name).absolute()

        def read() -> Credentials:
            nonlocal name
            loaded = cls.load(own, name, serves)
            name = loaded.name  # which a later certificate cannot change
            return loaded

        def with_earlier_key(old: Credentials, error: MooseError) -> Credentials:
            return replace(instead(old, error), authority=_trust_in(own / AUTHORITY), trusted=_trusted(own))

        files = [own / file for file in (AUTHORITY, CERTIFICATE, KEY)]
        return Reloading(lambda: [*files, *_pem_files(own / TRUSTED)], read, with_earlier_key)

    def authority_of(self, name: str) -> bytes:
        return self.trusted.get(name, self.authority)

    @property
    def authorities(self) -> bytes:
        return b"\n".join([self.authority, *filter(_authorities, self.trusted.values())])

    def identify(self, certificate: bytes) -> str:
        """The name in a certificate that is valid now. One party's authority cannot vouch for another's name."""
        name, begins, ends = _claims(certificate)
        if not _vouches(self.authority_of(name), certificate):
            raise RefusedError(f"The certificate of {name} comes from an authority that is not trusted for that name.")
        if not begins <= datetime.now(UTC) <= ends:
            raise RefusedError(f"The certificate of {name} has expired, or is not yet valid.")
        return name


def _own_folder(folder: Path, name: str | None) -> Path:
    below = folder / (name or "client")
    return below if not (folder / CERTIFICATE).exists() and below.is_dir() else folder


def _pem_files(folder: Path) -> list[Path]:
    try:
        return [folder / file for file in sorted(os.listdir(folder)) if file.endswith(".pem")]
    except OSError:
        return []


def _names(certificate: x509.Certificate) -> list[str]:
    names = checks.extension(certificate, x509.SubjectAlternativeName)
    return names.get_values_for_type(x509.DNSName) if names else []


def _name_problem(names: Sequence[str], wanted: str | None) -> str | None:
    if len(names) != 1:
        found = ", ".join(names) or "none"
        return f"needs one name, as a DNS entry of its subject alternative names, and has {found}"
    return None if wanted in (None, names[0]) else f"belongs to {names[0]}, not to {wanted}"


def _trust_in(path: Path) -> bytes:
    with suppress(ConfigurationError):
        return pem.of_certificates(pem.read_certificates(path))
    return _NOBODY


def _trusted(folder: Path) -> dict[str, bytes]:
    return {path.stem: _trust_in(path) for path in _pem_files(folder / TRUSTED)}


def _authorities(data: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(data)
    except ValueError:
        return []


@lru_cache(1024)
def _claims(certificate: bytes) -> tuple[str, datetime, datetime]:
    try:
        parsed = x509.load_pem_x509_certificate(certificate)
        [name] = _names(parsed)
    except Exception:  # the parser has a class of its own for each of many oddities, and the bytes may be anyone's
        raise RefusedError("The certificate is malformed, or is not for exactly one name.") from None
    return name[:128], parsed.not_valid_before_utc, parsed.not_valid_after_utc


@lru_cache(1024)
def _vouches(authority: bytes, certificate: bytes) -> bool:
    parsed = x509.load_pem_x509_certificate(certificate)
    return any(checks.is_issued_by(parsed, issuer) for issuer in _authorities(authority))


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
        .not_valid_before(min(end, datetime.now(UTC)) - timedelta(hours=1))  # clocks differ
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(pem.of_key(key))


def _authority(folder: Path) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    if not (folder / AUTHORITY).exists() and not (folder / AUTHORITY_KEY).exists():
        new_key, name = ec.generate_private_key(ec.SECP256R1()), f"moose authority {os.urandom(4).hex()}"
        draft = _draft(name, new_key, _AUTHORITY_DAYS, is_authority=True).issuer_name(_subject(name))
        _write_key(folder / AUTHORITY_KEY, new_key)
        (folder / AUTHORITY).write_bytes(draft.sign(new_key, hashes.SHA256()).public_bytes(_PEM))
    try:
        key = serialization.load_pem_private_key((folder / AUTHORITY_KEY).read_bytes(), None)
        authority = x509.load_pem_x509_certificate((folder / AUTHORITY).read_bytes())
        if isinstance(key, ec.EllipticCurvePrivateKey) and key.public_key() == authority.public_key():
            return authority, key
    except (ValueError, TypeError):
        pass
    raise ConfigurationError(f"{folder} holds an authority that `moose certs` did not make.")


def issue(folder: Path, names: Sequence[str], days: int = 365, renew: bool = False) -> list[str]:
    """Give each party a folder under `folder`'s authority, made if need be. Returns the names issued."""
    for name in names:
        if not _NAME.fullmatch(name):
            raise ConfigurationError(f"{name!r} cannot go in a certificate: use a-z, 0-9, '-' and '_'.")
    wanted = [name for name in dict.fromkeys(names) if renew or not (folder / name / CERTIFICATE).exists()]
    usages = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        authority, authority_key = _authority(folder)
        if wanted and (problem := checks.authority_problem(authority)):
            raise ConfigurationError(f"The authority's certificate in {folder} {problem}.")
        authority_id = checks.extension(authority, x509.SubjectKeyIdentifier)
        authority_id = authority_id or x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key())
        for name in wanted:
            key = ec.generate_private_key(ec.SECP256R1())
            certificate = (
                _draft(name, key, days, is_authority=False)
                .issuer_name(authority.subject)
                .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
                .add_extension(x509.AuthorityKeyIdentifier(authority_id.digest, None, None), critical=False)
                .add_extension(usages, critical=False)
                .sign(authority_key, hashes.SHA256())
            )
            (folder / name).mkdir(exist_ok=True)
            _write_key(folder / name / KEY, key)
            # A running worker would trust nobody for as long as this file is being rewritten.
            if _trust_in(folder / name / AUTHORITY) != pem.of_certificates([authority]):
                (folder / name / AUTHORITY).write_bytes(pem.of_certificates([authority]))
            (folder / name / CERTIFICATE).write_bytes(certificate.public_bytes(_PEM))
    except OSError as error:
        raise ConfigurationError(f"{error.filename}: {error.strerror}.") from None
    return wanted
