"""Which certificates load, judged against what gRPC itself can connect with."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

import moose_py as pm
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.transport.tls.issuing import issue
from tests.runtime.sites import eventually
from tests.runtime.transport.pki import CLIENT, SERVER, authority, grpc_connects, key_usage, leaf, write_folder

ROOT = authority()
UNKNOWN = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.3.4"), b"\5\0")


def own(**options):
    return ROOT, leaf(ROOT, **options)


def under(**options):
    issuer = authority(**options)
    return issuer, leaf(issuer)


def curve(name):
    return ec.generate_private_key(name())


def rsa_key(bits):
    return rsa.generate_private_key(65537, bits)


def only_for(name):
    return x509.NameConstraints([x509.DNSName(name)], None)


def under_a_reissued_authority():
    """The certificate names the serial number of the authority's earlier certificate."""
    pinned = x509.AuthorityKeyIdentifier(None, [x509.DirectoryName(ROOT.certificate.subject)], 7)
    return own(extensions=[pinned])


# How to make an authority and a certificate; and the cause for which a worker refuses them, if it does.
CASES = {
    "P-384": (lambda: own(key=curve(ec.SECP384R1)), None),
    "RSA-2048": (lambda: own(key=rsa_key(2048)), None),
    "RSA-1024": (lambda: own(key=rsa_key(1024)), None),
    "no stated purpose": (lambda: own(usages=()), None),
    "an Ed25519 authority": (lambda: under(key=ed25519.Ed25519PrivateKey.generate()), None),
    "a P-521 authority": (lambda: under(key=curve(ec.SECP521R1)), None),
    "an intermediate authority": (lambda: under(issuer=ROOT), None),
    "an authority for this name": (lambda: under(critical=[only_for("alice")]), None),
    "Ed25519": (lambda: own(key=ed25519.Ed25519PrivateKey.generate()), "key of type Ed25519"),
    "P-521": (lambda: own(key=curve(ec.SECP521R1)), "key of type P-521"),
    "secp256k1": (lambda: own(key=curve(ec.SECP256K1)), "key of type secp256k1"),
    "server only": (lambda: own(usages=[SERVER]), "not for client authentication"),
    "client only": (lambda: own(usages=[CLIENT]), "not for server authentication"),
    "expired": (lambda: own(days=(-2, -1)), "expired on"),
    "not yet valid": (lambda: own(days=(1, 2)), "not valid until .* clock says"),
    "not for signing": (lambda: own(extensions=[key_usage("key_agreement")]), "digitalSignature"),
    "a critical extension": (lambda: own(critical=[UNKNOWN]), r"critical extension 1\.2\.3\.4"),
    "SHA-3": (lambda: own(digest=hashes.SHA3_256()), "signed with SHA3-256"),
    "a missing intermediate": (lambda: (ROOT, leaf(authority(ROOT))), "but by 'CN=authority .* intermediate"),
    "an expired authority": (lambda: under(days=(-2, -1)), "in ca.pem expired on"),
    "an Ed448 authority": (lambda: under(key=ed448.Ed448PrivateKey.generate()), "in ca.pem has a key of type Ed448"),
    "an authority that may not sign": (lambda: under(extensions=[key_usage("digital_signature")]), "keyCertSign"),
    "an authority for other names": (lambda: under(critical=[only_for("example.com")]), "permitted subtree"),
    "a reissued authority": (under_a_reissued_authority, "unable to get local issuer"),
}


@pytest.fixture(scope="module")
def bob(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("bob"), ROOT, leaf(ROOT, "bob"))


@pytest.mark.parametrize("case", CASES)
def test_a_certificate_loads_exactly_if_grpc_can_use_it(case, bob, tmp_path):
    make, cause = CASES[case]
    alice = write_folder(tmp_path, *make())
    can_call, can_serve = grpc_connects(bob, alice, "bob"), grpc_connects(alice, bob, "alice")
    assert (can_call and can_serve) == (cause is None)
    for serves, works in ((False, can_call), (True, can_call and can_serve)):
        if works:
            assert Credentials.reloading(alice, "alice", serves=serves)().name == "alice"
        else:
            with pytest.raises(pm.ConfigurationError, match=cause):
                Credentials.reloading(alice, "alice", serves=serves)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("key.pem", lambda issued: leaf(ROOT).key_pem(), r"does not match key\.pem"),
        ("key.pem", lambda issued: issued.key_pem(password=b"secret"), r"key\.pem is encrypted"),
        ("key.pem", lambda issued: issued.pem, r"key\.pem does not hold a PEM private key"),
        ("cert.pem", lambda issued: issued.certificate.public_bytes(serialization.Encoding.DER), r"cert\.pem does not"),
        ("cert.pem", lambda issued: leaf(ROOT, names=[]).pem, "needs one name.* has none"),
        ("cert.pem", lambda issued: leaf(ROOT, names=[x509.DNSName(each) for each in "ab"]).pem, "has a, b"),
        ("ca.pem", lambda issued: b"", r"ca\.pem does not hold a PEM certificate"),
    ],
)
def test_a_faulty_file_is_named(file, content, cause, tmp_path):
    write_folder(tmp_path, ROOT, issued := leaf(ROOT))
    (tmp_path / file).write_bytes(content(issued))
    with pytest.raises(pm.ConfigurationError, match=cause):
        Credentials.load(tmp_path, "alice")


def test_files_that_windows_has_saved_work_with_grpc(bob, tmp_path):
    alice = write_folder(tmp_path / "alice", *own())
    for file in alice.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    loaded = Credentials.load(alice, "alice")
    for file, content in {"ca.pem": loaded.authority, "cert.pem": loaded.certificate, "key.pem": loaded.key}.items():
        (tmp_path / file).write_bytes(content)
    assert grpc_connects(tmp_path, bob, "alice")


def test_what_works_only_in_part_gets_a_warning(tmp_path, caplog):
    (write_folder(tmp_path, *own(key=rsa_key(1024))) / "trusted").mkdir()
    (tmp_path / "trusted/bob.pem").write_bytes(authority(days=(-2, -1)).pem)
    (tmp_path / "trusted/carole.pem").write_bytes(authority(days=(-2, -1)).pem + authority().pem)
    Credentials.load(tmp_path, "alice")
    weak, expired = caplog.messages
    assert "not on direct links: key too small" in weak
    assert "bob.pem vouches for nobody: its certificate expired on" in expired


def test_a_renewal_that_comes_early_is_taken_once_it_is_valid(tmp_path, caplog):
    credentials = Credentials.reloading(write_folder(tmp_path, *own()), "alice", retry_seconds=0.1)
    earlier, renewed = credentials(), leaf(ROOT, days=(2 / 86400, 1))
    write_folder(tmp_path, ROOT, renewed)
    assert credentials().certificate == earlier.certificate
    eventually(lambda: credentials().certificate == renewed.pem)
    assert len(caplog.messages) == 1 and "is not valid until" in caplog.text


@pytest.mark.parametrize("replacement", [None, b"", authority().pem], ids=["deleted", "emptied", "replaced"])
def test_an_authority_that_leaves_the_folder_is_not_trusted(replacement, tmp_path):
    credentials, caller = Credentials.reloading(write_folder(tmp_path, *own()), "alice"), leaf(ROOT, "client").pem
    assert credentials().identify(caller) == "client"
    (tmp_path / "ca.pem").unlink()
    if replacement is not None:
        (tmp_path / "ca.pem").write_bytes(replacement)
    with pytest.raises(pm.RefusedError, match="not trusted"):
        credentials().identify(caller)


def test_what_is_issued_passes_the_strict_checks_of_newer_pythons(tmp_path):
    issue(tmp_path, ["broker"])
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "broker/cert.pem", tmp_path / "broker/key.pem")
    client = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    server.num_tickets = 0
    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as thread:
        accepted = thread.submit(server.wrap_socket, far, server_side=True)
        with client.wrap_socket(near, server_hostname="broker") as connection, accepted.result():
            assert connection.getpeercert()["subjectAltName"] == (("DNS", "broker"),)


def test_an_authority_without_key_identifiers_goes_on_issuing(bob, tmp_path):
    (tmp_path / "ca.pem").write_bytes(ROOT.pem)
    (tmp_path / "ca.key").write_bytes(ROOT.key_pem())
    issue(tmp_path, ["alice"])
    assert Credentials.load(tmp_path, "alice", serves=True) and grpc_connects(tmp_path / "alice", bob, "alice")
    (tmp_path / "ca.key").write_bytes(authority().key_pem())
    with pytest.raises(pm.ConfigurationError, match="did not make"):
        issue(tmp_path, ["carole"])
