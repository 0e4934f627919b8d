"""Issuing and loading certificates. A party's identity is the one DNS name in its certificate."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from moose_runtime.config import Reloading
from moose_runtime.errors import ConfigurationError, MooseError, RefusedError

AUTHORITY, AUTHORITY_KEY, CERTIFICATE, KEY = "ca.pem", "ca.key", "cert.pem", "key.pem"
TRUSTED = "trusted"  # a subfolder, in which NAME.pem is the authority of NAME

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")  # TLS ignores case, so "Bob" could pass for "bob"
_PEM = serialization.Encoding.PEM
_AUTHORITY_DAYS = 3650


@dataclass(frozen=True)
class Credentials:
    name: str
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)
    trusted: Mapping[str, bytes] = field(default_factory=dict)  # the authorities of those whose own is not ours
    folder: Path = Path()  # since Python's ssl takes a key only from a file

    @classmethod
    def load(cls, folder: str | os.PathLike[str], name: str | None) -> Credentials:
        """From a party's folder, or from the folder above it. Refuses what a handshake would fail on."""
        folder = _own_folder(Path(folder), name)
        try:
            others = _trusted(folder)
            authority, certificate, key = ((folder / file).read_bytes() for file in (AUTHORITY, CERTIFICATE, KEY))
            own, trusted = (
                x509.load_pem_x509_certificate(certificate),
                x509.load_pem_x509_certificates(authority),
            )
            names = own.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            [identity] = names.get_values_for_type(x509.DNSName)
            public_key = serialization.load_pem_private_key(key, None).public_key()
        except OSError as error:
            raise ConfigurationError(f"{error.filename}: {error.strerror}. `moose certs` makes these.") from None
        except (ValueError, TypeError, x509.ExtensionNotFound):
            raise ConfigurationError(f"{folder} does not hold a PEM key and a certificate for one name.") from None
        if faulty := [other for other, data in others.items() if not _authorities(data)]:
            raise ConfigurationError(f"{folder / TRUSTED / faulty[0]}.pem does not hold a PEM certificate.")
        if name not in (None, identity):
            problem = f"belongs to {identity}, not to {name}"
        elif public_key != own.public_key():
            problem = f"does not match {KEY}"
        elif own.not_valid_after_utc < datetime.now(UTC):
            problem = f"expired on {own.not_valid_after_utc:%Y-%m-%d}"
        elif not any(_issued_by(own, issuer) for issuer in trusted):
            problem = f"was not issued by the authority in {AUTHORITY}"
        else:
            return cls(identity, authority, certificate, key, others, folder.absolute())
        raise ConfigurationError(f"The certificate in {folder} {problem}.")

    @classmethod
    def reloading(
        cls,
        folder: str | os.PathLike[str],
        name: str | None,
        instead: Callable[[Credentials, MooseError], Credentials] = lambda old, error: old,
    ) -> Callable[[], Credentials]:
        """Files that do not fit together, as in the middle of a renewal, leave the earlier key in use.

        Trust is always as the files now say, and a faulty file vouches for nobody.
        """
        own = _own_folder(Path(folder), name)
        others = own / TRUSTED
        files, identity = [own / file for file in (AUTHORITY, CERTIFICATE, KEY)], cls.load(own, name).name
        return Reloading(
            lambda: [*files, *_pem_files(others)],
            lambda: cls.load(own, identity),
            lambda old, error: replace(instead(old, error), trusted=_trusted(own)),
        )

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


def _trusted(folder: Path) -> dict[str, bytes]:
    found = {}
    for path in _pem_files(folder / TRUSTED):
        found[path.stem] = b"unreadable"
        with suppress(OSError):
            found[path.stem] = path.read_bytes()
    return found


def _authorities(data: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(data)
    except ValueError:
        return []


@lru_cache(1024)
def _claims(certificate: bytes) -> tuple[str, datetime, datetime]:
    try:
        parsed = x509.load_pem_x509_certificate(certificate)
        [name] = parsed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value.get_values_for_type(
            x509.DNSName
        )
    except Exception:  # the parser has a class of its own for each of many oddities, and the bytes may be anyone's
        raise RefusedError("The certificate is malformed, or is not for exactly one name.") from None
    return name[:128], parsed.not_valid_before_utc, parsed.not_valid_after_utc


@lru_cache(1024)
def _vouches(authority: bytes, certificate: bytes) -> bool:
    return any(_issued_by(x509.load_pem_x509_certificate(certificate), issuer) for issuer in _authorities(authority))


def _issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _draft(name: str, key: ec.EllipticCurvePrivateKey, days: int, is_authority: bool) -> x509.CertificateBuilder:
    end = datetime.now(UTC) + timedelta(days)
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(min(end, datetime.now(UTC)) - timedelta(hours=1))  # clocks differ
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
    )


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))


def _authority(folder: Path) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    if not (folder / AUTHORITY).exists() and not (folder / AUTHORITY_KEY).exists():
        new_key, name = ec.generate_private_key(ec.SECP256R1()), f"moose authority {os.urandom(4).hex()}"
        draft = _draft(name, new_key, _AUTHORITY_DAYS, is_authority=True).issuer_name(_subject(name))
        _write_key(folder / AUTHORITY_KEY, new_key)
        (folder / AUTHORITY).write_bytes(draft.sign(new_key, hashes.SHA256()).public_bytes(_PEM))
    try:
        key = serialization.load_pem_private_key((folder / AUTHORITY_KEY).read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return x509.load_pem_x509_certificate((folder / AUTHORITY).read_bytes()), key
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
        for name in wanted:
            key = ec.generate_private_key(ec.SECP256R1())
            certificate = (
                _draft(name, key, days, is_authority=False)
                .issuer_name(authority.subject)
                .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
                .add_extension(usages, critical=False)
                .sign(authority_key, hashes.SHA256())
            )
            (folder / name).mkdir(exist_ok=True)
            _write_key(folder / name / KEY, key)
            (folder / name / AUTHORITY).write_bytes(authority.public_bytes(_PEM))
            (folder / name / CERTIFICATE).write_bytes(certificate.public_bytes(_PEM))
    except OSError as error:
        raise ConfigurationError(f"{error.filename}: {error.strerror}.") from None
    return wanted
