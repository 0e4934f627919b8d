"""Loads a party's credentials, and tells who has presented a certificate. An identity is its one DNS name."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from cryptography import x509

from moose_runtime.config import RETRY_SECONDS, Reloading
from moose_runtime.errors import ConfigurationError, MooseError, RefusedError
from moose_runtime.transport.tls import certificate_checks as checks
from moose_runtime.transport.tls import pem
from moose_runtime.transport.tls.pem import AUTHORITY, CERTIFICATE, KEY, TRUSTED

log = logging.getLogger("moose")

_NOBODY = b"no authority"  # not empty, since gRPC would then trust the system's authorities


def _keep_and_warn(old: Credentials, error: MooseError) -> Credentials:
    log.warning("%s The earlier key and certificate stay in use.", error.message)
    return old


@dataclass(frozen=True)
class Credentials:
    """A party's own key and certificate, and the authorities that it trusts, all in PEM."""

    name: str
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)
    trusted: Mapping[str, bytes] = field(default_factory=dict)  # by name, for parties that have their own authority
    folder: Path = Path()  # since Python's ssl takes a key only from a file

    @classmethod
    def load(cls, folder: str | os.PathLike[str], name: str | None, serves: bool = False) -> Credentials:
        """Read a party's folder, or find it in the folder above. Refuse what a handshake would fail on.

        `serves` says that the party is a worker, whose certificate must also do for a server.
        """
        folder = own_folder(Path(folder), name)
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
            problems = list(map(checks.authority_problem, certificates))
            if all(problems):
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
        retry_seconds: float = RETRY_SECONDS,
    ) -> Callable[[], Credentials]:
        """Return a function that gives the credentials as the folder now holds them.

        Files that do not fit together, as in the middle of a renewal, leave the earlier key in use: `instead` gets the
        earlier credentials and the error to report, and returns those to keep. Trust is always as the files now say,
        and a faulty or missing file vouches for nobody.
        """
        own = own_folder(Path(folder), name).absolute()

        def read() -> Credentials:
            nonlocal name
            loaded = cls.load(own, name, serves)
            name = loaded.name  # which a later certificate cannot change
            return loaded

        def with_earlier_key(old: Credentials, error: MooseError) -> Credentials:
            return replace(instead(old, error), authority=_trust_in(own / AUTHORITY), trusted=_trusted(own))

        files = [own / file for file in (AUTHORITY, CERTIFICATE, KEY)]
        return Reloading(lambda: [*files, *_pem_files(own / TRUSTED)], read, with_earlier_key, retry_seconds)

    def authority_of(self, name: str) -> bytes:
        """Return the only authority that may vouch for a name."""
        return self.trusted.get(name, self.authority)

    @property
    def authorities(self) -> bytes:
        """All the authorities that a handshake accepts. `identify` then holds each to its own name."""
        return b"\n".join([self.authority, *filter(_parsed_authorities, self.trusted.values())])

    def identify(self, certificate: bytes) -> str:
        """Return the name in a certificate that is valid now. One party's authority cannot vouch for another."""
        name, begins, ends = _claims(certificate)
        if not _vouches(self.authority_of(name), certificate):
            raise RefusedError(f"The certificate of {name} comes from an authority that is not trusted for that name.")
        if not begins <= datetime.now(UTC) <= ends:
            raise RefusedError(f"The certificate of {name} has expired, or is not yet valid.")
        return name


def own_folder(folder: Path, name: str | None) -> Path:
    """Return the folder with a party's key, given either that or the authority's folder above it.

    `moose certs` puts each party in a subfolder of its name. A caller that gives no name gets "client".
    """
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


def check_owner(folder: Path, name: str) -> None:
    """Refuse a folder whose certificate is for another name. Unlike `Credentials.load`, this takes an expired one."""
    if problem := _name_problem(_names(pem.read_certificates(folder / CERTIFICATE)[0]), name):
        raise ConfigurationError(f"The certificate in {folder} {problem}.")


def _trust_in(path: Path) -> bytes:
    """Return the authorities in a file. A faulty or missing one gives a stand-in that vouches for nobody."""
    with suppress(ConfigurationError):
        return pem.of_certificates(pem.read_certificates(path))
    return _NOBODY


def _trusted(folder: Path) -> dict[str, bytes]:
    return {path.stem: _trust_in(path) for path in _pem_files(folder / TRUSTED)}


def _parsed_authorities(data: bytes) -> list[x509.Certificate]:
    """Return the certificates in PEM text, or none if it is faulty, as `_NOBODY` is."""
    try:
        return x509.load_pem_x509_certificates(data)
    except ValueError:
        return []


@lru_cache(1024)
def _claims(certificate: bytes) -> tuple[str, datetime, datetime]:
    """Return the name that a certificate claims, and when its validity begins and ends. Nothing is verified."""
    try:
        parsed = x509.load_pem_x509_certificate(certificate)
        [name] = _names(parsed)
    except Exception:  # the parser has a class of its own for each of many oddities, and the bytes may be anyone's
        raise RefusedError("The certificate is malformed, or is not for exactly one name.") from None
    return name[:128], parsed.not_valid_before_utc, parsed.not_valid_after_utc


@lru_cache(1024)
def _vouches(authority: bytes, certificate: bytes) -> bool:
    """Say whether one of the certificates in `authority` has issued this one directly."""
    parsed = x509.load_pem_x509_certificate(certificate)
    return any(checks.is_issued_by(parsed, issuer) for issuer in _parsed_authorities(authority))
