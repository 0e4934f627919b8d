"""Makes certificates as other tools than `moose certs` do, and shows by a handshake which of them work."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PEM = serialization.Encoding.PEM
SERVER, CLIENT = ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH


class Issued(NamedTuple):
    certificate: x509.Certificate
    key: object

    @property
    def pem(self):
        return self.certificate.public_bytes(PEM)

    def key_pem(self, form=serialization.PrivateFormat.PKCS8, password=None):
        encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
        return self.key.private_bytes(PEM, form, encryption)


def key_usage(*allowed):
    names = "digital_signature content_commitment key_encipherment data_encipherment key_agreement key_cert_sign"
    names += " crl_sign encipher_only decipher_only"
    return x509.KeyUsage(**{name: name in allowed for name in names.split()})


def _issue(name, issuer, key, days, extensions, critical=(), digest=None, **signing):
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    begins, ends = (datetime.now(UTC) + timedelta(each) for each in days)
    issuer_name, signer = (issuer.certificate.subject, issuer.key) if issuer else (subject, key)
    builder = x509.CertificateBuilder(issuer_name, subject, key.public_key(), x509.random_serial_number(), begins, ends)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    for extension in critical:
        builder = builder.add_extension(extension, critical=True)
    is_edwards = isinstance(signer, ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey)
    return Issued(builder.sign(signer, None if is_edwards else digest or hashes.SHA256(), **signing), key)


def authority(issuer=None, key=None, days=(-2, 30), extensions=(), is_authority=True, **options):
    constraints = [] if is_authority is None else [x509.BasicConstraints(is_authority, None)]
    return _issue(f"authority {os.urandom(4).hex()}", issuer, key, days, [*constraints, *extensions], **options)


def leaf(issuer, name="alice", key=None, days=(-2, 30), usages=(SERVER, CLIENT), extensions=(), names=None, **options):
    names = [x509.DNSName(name)] if names is None else names
    extensions = list(extensions)
    if names:
        extensions.append(x509.SubjectAlternativeName(names))
    if usages:
        extensions.append(x509.ExtendedKeyUsage(usages))
    return _issue(name, issuer, key, days, extensions, **options)


def write_folder(folder, trusted, own, chain=()):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ca.pem").write_bytes(trusted.pem)
    (folder / "cert.pem").write_bytes(b"".join(each.pem for each in (own, *chain)))
    (folder / "key.pem").write_bytes(own.key_pem())
    return folder


def grpc_connects(server, client, name):
    """Say whether gRPC by itself makes a call between two folders. Each trusts the other's authority."""
    (server_ca, *server_pair), (client_ca, *client_pair) = (
        [(folder / file).read_bytes() for file in ("ca.pem", "key.pem", "cert.pem")] for folder in (server, client)
    )
    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    listener = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("test", echo)])
    try:
        port = listener.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([server_pair], client_ca, True))
    except RuntimeError:
        return False
    listener.start()
    tls = grpc.ssl_channel_credentials(server_ca, *client_pair)
    options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
    try:
        with grpc.secure_channel(f"127.0.0.1:{port}", tls, options) as channel:
            return channel.unary_unary("/test/Echo")(b"x", timeout=10) == b"x"
    except grpc.RpcError:
        return False
    finally:
        listener.stop(None).wait()
