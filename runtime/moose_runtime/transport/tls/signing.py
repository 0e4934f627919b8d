"""Signs messages with the key of a certificate, so that they can be believed by whatever route they come."""

from __future__ import annotations

from typing import Any, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from google.protobuf.message import DecodeError, Message

from moose_runtime.errors import RefusedError
from moose_runtime.protos.jobs_pb2 import Signed
from moose_runtime.transport.tls.certificates import Credentials

Content = TypeVar("Content", bound=Message)


def _scheme(key: Any) -> tuple[Any, ...]:
    """Return the further arguments that `sign` and `verify` take for this type of key."""
    if isinstance(key, ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey):
        return (ec.ECDSA(hashes.SHA256()),)
    if isinstance(key, rsa.RSAPrivateKey | rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH), hashes.SHA256()
    return ()


def _labelled(kind: type[Message], content: bytes) -> bytes:
    """Prefix a message with its type, so that no signature on another type or from a TLS handshake passes for it."""
    return f"{kind.DESCRIPTOR.full_name}\0".encode() + content


def sign(message: Message, credentials: Credentials) -> bytes:
    """Return a message together with its signature and the signer's certificate."""
    key: Any = serialization.load_pem_private_key(credentials.key, None)
    content = message.SerializeToString()
    signature = key.sign(_labelled(type(message), content), *_scheme(key))
    return Signed(content=content, certificate=credentials.certificate, signature=signature).SerializeToString()


def verify(data: bytes, kind: type[Content], credentials: Credentials) -> tuple[str, Content]:
    """Check what `sign` has returned, and return the signer's identity and the message."""
    try:
        signed = Signed.FromString(data)
        identity = credentials.identify(signed.certificate)
        key: Any = x509.load_pem_x509_certificate(signed.certificate).public_key()
        key.verify(signed.signature, _labelled(kind, signed.content), *_scheme(key))
        return identity, kind.FromString(signed.content)
    except (DecodeError, InvalidSignature, UnsupportedAlgorithm, ValueError, TypeError):
        raise RefusedError("The message is malformed, or its signature is wrong.") from None
