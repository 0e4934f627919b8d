"""Finds out why a certificate cannot work, before a handshake fails and tells the other end nothing.

The rules are those of BoringSSL, as gRPC sets it up, since every connection starts over gRPC. Direct links use Python's
OpenSSL, which is stricter about weak keys. Each check returns the end of a sentence, or None if all is well.
"""

from __future__ import annotations

import ssl
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, PublicKeyAlgorithmOID

Extension = TypeVar("Extension", bound=x509.ExtensionType)

_CURVES = {"secp224r1": "P-224", "secp256r1": "P-256", "secp384r1": "P-384", "secp521r1": "P-521"}
_ALGORITHMS = {
    PublicKeyAlgorithmOID.DSA: "DSA",
    PublicKeyAlgorithmOID.ED25519: "Ed25519",
    PublicKeyAlgorithmOID.ED448: "Ed448",
    PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5: "RSA",
    PublicKeyAlgorithmOID.RSASSA_PSS: "RSA-PSS",
}
_PARTY_KEYS = ("P-256", "P-384", "RSA")
_AUTHORITY_KEYS = (*_CURVES.values(), "Ed25519", "RSA")
_HASHES = ("sha224", "sha256", "sha384", "sha512")
_FEWEST_RSA_BITS = 1024

# OpenSSL's codes for what BoringSSL refuses too: an issuer whose identifier differs, a name that an authority's
# constraints do not permit or that they exclude, and a curve without a name.
_FATAL_CODES = (20, 47, 48, 94)


def extension(certificate: x509.Certificate, kind: type[Extension]) -> Extension | None:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _key_type(certificate: x509.Certificate) -> str:
    """Return the name of a key's curve or algorithm. A short RSA key is named with its size, as in "RSA-512"."""
    algorithm = certificate.public_key_algorithm_oid
    with suppress(ValueError, UnsupportedAlgorithm):
        key = certificate.public_key()
        if isinstance(key, ec.EllipticCurvePublicKey):
            return _CURVES.get(key.curve.name, key.curve.name)
        if isinstance(key, rsa.RSAPublicKey) and key.key_size < _FEWEST_RSA_BITS:
            return f"RSA-{key.key_size}"
    return _ALGORITHMS.get(algorithm, algorithm.dotted_string)


def key_problem(certificate: x509.Certificate, usable: Sequence[str] = _PARTY_KEYS) -> str | None:
    """Check that the certificate's key is of one of the `usable` types."""
    found = _key_type(certificate)
    if found in usable:
        return None
    return f"has a key of type {found}, which gRPC's TLS cannot use. Issue it with a P-256, P-384 or RSA-2048 key"


def date_problem(certificate: x509.Certificate) -> str | None:
    """Check that the certificate is valid now."""
    now = datetime.now(UTC)
    if certificate.not_valid_after_utc < now:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}. Have it renewed"
    if now < certificate.not_valid_before_utc:
        begins = certificate.not_valid_before_utc
        return (
            f"is not valid until {begins:%Y-%m-%d %H:%M:%S} UTC, and this machine's clock says {now:%Y-%m-%d %H:%M:%S}"
        )
    return None


def usage_problem(certificate: x509.Certificate, serves: bool) -> str | None:
    """Check what the certificate may be used for. Everyone dials workers, and a worker also `serves`."""
    if (purposes := extension(certificate, x509.ExtendedKeyUsage)) is not None:
        remedy = "Issue it with the extended key usages serverAuth and clientAuth"
        if ExtendedKeyUsageOID.CLIENT_AUTH not in purposes:
            return f"is not for client authentication, which workers too need to call each other. {remedy}"
        if serves and ExtendedKeyUsageOID.SERVER_AUTH not in purposes:
            return f"is not for server authentication, which a worker needs. {remedy}"
    if (usage := extension(certificate, x509.KeyUsage)) and not usage.digital_signature:
        return "lacks the key usage digitalSignature, which TLS needs"
    for each in certificate.extensions:
        if each.critical and isinstance(each.value, x509.UnrecognizedExtension):
            return f"has the critical extension {each.oid.dotted_string}, which TLS does not know"
    return None


def authority_problem(authority: x509.Certificate) -> str | None:
    """Check that a certificate can serve as an authority now."""
    if (usage := extension(authority, x509.KeyUsage)) and not usage.key_cert_sign:
        return "is not an authority's, since it lacks the key usage keyCertSign"
    return key_problem(authority, _AUTHORITY_KEYS) or date_problem(authority)


def issuer_problem(certificate: x509.Certificate, authorities: Sequence[x509.Certificate], file: str) -> str | None:
    """Check that one of the `authorities`, which come from `file`, has issued the certificate and is usable.

    Several may have issued it, as after a renewal under the same key, and one that is usable is enough.
    """
    with suppress(UnsupportedAlgorithm):
        if (digest := certificate.signature_hash_algorithm) and digest.name not in _HASHES:
            return f"is signed with {digest.name.upper()}, which is not accepted. Have it signed with SHA-256"
    issuer = certificate.issuer.rfc4514_string()
    problems = [authority_problem(each) for each in authorities if is_issued_by(certificate, each)]
    if not problems:
        return (
            f"was not issued by the authority in {file}, but by {issuer!r}. That one's certificate must be in "
            f"{file}, even if it is an intermediate authority"
        )
    return f"comes from {issuer!r}, whose certificate in {file} {problems[0]}" if all(problems) else None


def openssl_error(authorities: bytes, certificate: Path, key: Path) -> ssl.SSLError | None:
    """Shake hands with oneself in memory, and return the error if that fails."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for context in (server, client):
            context.load_cert_chain(certificate, key, password="")
        # The server alone verifies, since every certificate must do for a client and some do for nothing else.
        client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
        server.verify_mode = ssl.CERT_REQUIRED
        server.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        server.load_verify_locations(cadata=authorities.decode())
        ends = client.wrap_bio(to_client, to_server), server.wrap_bio(to_server, to_client, server_side=True)
        for end in ends * 3:  # the ends take turns, and three each are enough to finish
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        return error
    except OSError:
        pass  # the files were swapped just now, and so will be read and checked again
    return None


def is_fatal(error: ssl.SSLError) -> bool:
    """Say whether gRPC too would fail, and not only direct links."""
    return isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _FATAL_CODES


def describe(error: ssl.SSLError) -> str:
    """Return the cause of a failed handshake in plain words."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message
    return (error.reason or str(error)).lower().replace("_", " ").removeprefix("ee ")  # OpenSSL's "end entity"
