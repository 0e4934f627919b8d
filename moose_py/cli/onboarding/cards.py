"""A card is the file by which one organisation introduces itself to the others.

It holds a name, the certificate of the authority that vouches for that name, and the address of a worker if there is
one. It holds no secret and asks for no right. Anyone can write a card under any name, so operators compare its
fingerprint by another route, and everything in it is checked before it reaches a file or the terminal.
"""

from __future__ import annotations

import hashlib
import json
import ssl
import textwrap
from pathlib import Path
from typing import Annotated, NamedTuple

from cryptography import x509
from msgspec import Meta

from moose_py.ir.text import printable
from moose_runtime import config
from moose_runtime.errors import ConfigurationError
from moose_runtime.transport import addresses
from moose_runtime.transport.tls import certificate_checks, issuing, pem

FORMAT_VERSION = 1

_MOST_ADDRESS_CHARACTERS = 260  # a DNS name and a port
_FINGERPRINT_DIGITS = 32
# The first two stand for every interface, and gRPC would read the others as the scheme of a URI.
_UNDIALABLE_HOSTS = ("0.0.0.0", "[::]", "unix", "unix-abstract", "vsock", "dns", "ipv4", "ipv6", "xds", "google-c2p")


class CardFile(config.TomlTable, frozen=True):
    """The keys of a card."""

    name: config.Text = ""
    address: config.Text | None = None
    authority: Annotated[str, Meta(max_length=1 << 15, description="one certificate in PEM")] = ""


class Card(NamedTuple):
    """An organisation's name, address and certificate authority, as it tells them to the others."""

    name: str
    address: str | None  # of its worker; None if it only calls or deploys
    authority: x509.Certificate

    @property
    def authority_pem(self) -> bytes:
        return pem.of_certificates([self.authority])

    @property
    def fingerprint(self) -> str:
        """A hash to read out over the telephone. It covers all that the card says, and not how its file is laid out."""
        content = json.dumps(["moose card", self.name, self.address, self.authority_pem.decode()])
        digits = hashlib.sha256(content.encode()).hexdigest()[:_FINGERPRINT_DIGITS]
        return "-".join(textwrap.wrap(digits, 4))

    def to_bytes(self) -> bytes:
        """Return the card's file. The authority comes last, so a card that is cut short anywhere is refused."""
        lines = ["# A card for `moose join`. It holds no secret.", f"version = {FORMAT_VERSION}"]
        lines.append(f'name = "{self.name}"')
        if self.address:
            lines.append(f'address = "{self.address}"')
        lines.append(f'authority = """\n{self.authority_pem.decode()}"""\n')
        return "\n".join(lines).encode()


def check_address(address: str) -> None:
    """Refuse what is not a HOST:PORT that another organisation could dial."""
    if len(address) > _MOST_ADDRESS_CHARACTERS:
        raise ConfigurationError(f"An address has at most {_MOST_ADDRESS_CHARACTERS} characters.")
    host, port = addresses.split_address(address)
    if host.lower() in _UNDIALABLE_HOSTS or port == 0:
        raise ConfigurationError(f"Nobody can dial {address}. A card needs the address at which others reach a worker.")


def _parse_authority(text: str) -> x509.Certificate:
    """Return the one certificate in a card's `authority`, if a worker could trust it."""
    if "PRIVATE KEY" in text:
        raise ConfigurationError("It holds a private key. Tell its sender, who must run `moose init --new-keys`.")
    authority, *others = pem.parse_certificates(text.encode(), "`authority`")
    if others:
        raise ConfigurationError("`authority` must be one certificate in PEM.")
    if problem := certificate_checks.authority_problem(authority):
        raise ConfigurationError(f"Its authority's certificate {problem}.")
    try:  # a worker loads all its authorities at once, so one that TLS cannot read would shut everyone out
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.of_certificates([authority]).decode())
    except ssl.SSLError:
        raise ConfigurationError("TLS cannot read its authority's certificate.") from None
    return authority


def _without_extra_spacing(text: str) -> str:
    """Undo what mail does to line ends and blanks, and drop empty lines. No value in a card depends on them."""
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def read_card(path: Path) -> Card:
    """Read and check a card, which may come from anyone."""
    try:
        with config.about(path):
            text = _without_extra_spacing(config.read_text(path))
            fields = config.convert(config.parse_toml(text, FORMAT_VERSION), CardFile)
            if not (fields.name and fields.authority):
                raise ConfigurationError("A card has a `name` and an `authority`.")
            issuing.check_name(fields.name)
            if fields.address is not None:
                check_address(fields.address)
            return Card(fields.name, fields.address, _parse_authority(fields.authority))
    except ConfigurationError as error:
        remedy = "Give the whole NAME.card file, as its sender's `moose init` wrote it."
        raise ConfigurationError(f"{printable(error.message)} {remedy}") from None
