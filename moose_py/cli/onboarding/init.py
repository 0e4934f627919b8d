"""`moose init` makes an organisation's keys, its settings, and the card that it sends to the others."""

from __future__ import annotations

import shlex
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from moose_py.cli.onboarding.cards import Card, check_address, read_card
from moose_py.cli.onboarding.changes import Changes
from moose_py.cli.onboarding.grants import show_rights
from moose_py.cli.onboarding.organisation import Organisation
from moose_runtime import config
from moose_runtime.errors import ConfigurationError
from moose_runtime.transport import addresses
from moose_runtime.transport.tls import certificate_checks, pem
from moose_runtime.transport.tls.certificates import Credentials, check_owner, own_folder
from moose_runtime.transport.tls.issuing import Authority, check_name
from moose_runtime.transport.tls.pem import AUTHORITY, AUTHORITY_KEY, CERTIFICATE, KEY, TRUSTED

_WORKER = """\
# The settings of `moose worker --config worker.toml`. Paths are relative to this file.
version = 1
storage = "storage"
policy = "policy.toml"
"""
_POLICY = """\
# What each identity may do at this party's worker. All else is refused.
version = 1
"""
_CLUSTER = """\
# Where the workers are, for `--cluster cluster.toml` and `pm.connect`.
version = 1
wait = 60
"""


class Endpoint(NamedTuple):
    """A worker's addresses, as far as the flags give them."""

    address: str | None  # at which the others reach it
    listen: str | None
    direct: int | None


class Renewal(NamedTuple):
    """The flags that say which keys to replace, and how long a new certificate lasts."""

    certificate: bool
    authority: bool
    days: int


def _retire(changes: Changes, authority_folder: Path, own: Path) -> None:
    """Copy the present keys aside, so that replacing them by mistake loses nothing."""
    retired = authority_folder / f"retired.{datetime.now(UTC):%Y-%m-%d.%H%M%S.%f}"
    for path in (authority_folder / AUTHORITY_KEY, own / AUTHORITY, own / KEY, own / CERTIFICATE):
        if data := changes.read(path):
            changes.write({retired / path.name: data})


def _issuer(credentials: Credentials) -> x509.Certificate:
    """Return the usable authority that has issued these credentials. Loading them has shown that there is one."""
    certificate = x509.load_pem_x509_certificate(credentials.certificate)
    authorities = x509.load_pem_x509_certificates(credentials.authority)
    issuers = (each for each in authorities if certificate_checks.is_issued_by(certificate, each))
    return next(each for each in issuers if not certificate_checks.authority_problem(each))


def _renew(changes: Changes, authority: Authority | None, own: Path, name: str, days: int) -> x509.Certificate:
    """Replace a key and its certificate under the same authority, and return that authority's certificate."""
    if authority is None or authority.certificate not in pem.read_certificates(own / AUTHORITY):
        raise ConfigurationError(f"The key of the authority in {own} is not here. Renew the certificate where it is.")
    files = authority.issue(own, name, days)
    del files[own / AUTHORITY]  # to which the operator may have added others
    changes.write(files)
    return authority.certificate


def _provide_keys(
    changes: Changes, organisation: Organisation, own: Path, name: str, renewal: Renewal
) -> x509.Certificate:
    """Keep the keys in the folder `own`, or issue new ones. Return the certificate of their authority."""
    folder, has_certificate = organisation.folder / "certs", changes.read(own / CERTIFICATE) is not None
    if has_certificate:
        check_owner(own, name)
    if renewal.authority:
        _retire(changes, folder, own)
        authority = None
    elif has_certificate and not renewal.certificate:
        return _issuer(Credentials.load(own, name))
    elif not has_certificate and changes.read(own / KEY) is not None:
        raise ConfigurationError(f"{own} has a key and no {CERTIFICATE}. Add that, or start anew with --new-keys.")
    else:
        with config.about(folder):
            authority = Authority.read(folder)
        if has_certificate:
            return _renew(changes, authority, own, name, renewal.days)
    if authority is None:
        authority = Authority.new()
        changes.write(authority.files(folder))
    files = authority.issue(own, name, renewal.days)
    if changes.read(own / TRUSTED / f"{name}.pem"):  # if that file stayed, it would vouch for the old keys
        files[own / TRUSTED / f"{name}.pem"] = files[own / AUTHORITY]
    changes.write(files)
    return authority.certificate


def _earlier_card(path: Path, own: Path) -> Card | None:
    """Return the card that was made for the present keys. A stranger's may have been saved in its place."""
    with suppress(ConfigurationError):
        card = read_card(path)
        if card.authority in pem.read_certificates(own / AUTHORITY):
            return card
    return None


def _provide_worker(changes: Changes, organisation: Organisation, card: Card, certs: str, endpoint: Endpoint) -> None:
    """Write a worker's settings, and a policy that allows nothing."""
    assert card.address
    port = addresses.split_address(card.address)[1]
    listen = endpoint.listen or (card.address if addresses.is_loopback(card.address) else f"0.0.0.0:{port}")
    if addresses.split_address(listen)[1] == endpoint.direct:
        raise ConfigurationError("--direct needs another port than the one that the worker listens on.")
    changes.write({organisation.worker_file: _WORKER.encode()})
    for key, value in {"name": card.name, "listen": listen, "direct": endpoint.direct, "certs": certs}.items():
        changes.set(organisation.worker_file, [key], value)
    policy = organisation.folder / "policy.toml"
    if changes.read(policy) is None:
        changes.write({policy: _POLICY.encode()})
    changes.private_folders.append(organisation.folder / "storage")


def _provide_cluster_file(
    changes: Changes, organisation: Organisation, card: Card, certs: str, old_address: str | None
) -> None:
    """Write a cluster file if there is none, and enter this worker's new address unless the old one was edited."""
    file = organisation.cluster_file
    if changes.read(file) is None:
        changes.write({file: _CLUSTER.encode()})
        changes.set(file, ["certs"], certs)
        old_address = None
    if card.address != old_address and changes.fields(file).get("workers", {}).get(card.name) == old_address:
        changes.set_in_order(file, "workers", card.name, card.address)


def run(name: str, folder: Path, endpoint: Endpoint, renewal: Renewal) -> None:
    """Make whatever the folder lacks, and say what to send."""
    check_name(name)
    organisation, changes = Organisation(folder), Changes(folder)
    if organisation.name not in (None, name):
        raise ConfigurationError(f"{folder} is the folder of {organisation.name}. Give {name} its own, with --dir.")
    own = own_folder(organisation.certs, name) if organisation.certs else folder / "certs" / name
    certs = str(own.relative_to(folder) if own.is_relative_to(folder) else own)
    card_file = folder / f"{name}.card"
    earlier = _earlier_card(card_file, own)
    old_address = earlier.address if earlier else None
    address = old_address if endpoint.address is None else endpoint.address
    if address is not None:
        check_address(address)
    elif organisation.runs_worker or endpoint.listen or endpoint.direct:
        raise ConfigurationError("A worker needs --address HOST:PORT, at which the others reach it.")

    card = Card(name, address, _provide_keys(changes, organisation, own, name, renewal))
    if address and not organisation.runs_worker:
        _provide_worker(changes, organisation, card, certs, endpoint)
    _provide_cluster_file(changes, organisation, card, certs, old_address)
    changes.write({card_file: card.to_bytes()})
    policy = changes.fields(organisation.worker_file).get("policy")
    if policy:
        show_rights(changes, folder / policy)
    changes.commit()

    print(f"Wrote {', '.join(map(str, changes.paths))}." if changes.paths else f"{folder} is set up, and is kept.")
    if organisation.runs_worker and (address != old_address or endpoint.listen or endpoint.direct):
        print(f"{organisation.worker_file} is kept. Edit `listen` and `direct` there if they must change.")
    print(f"Send {card_file} to the others, and no other file. Tell them its fingerprint by another route:")
    print(f"  {name}  {card.fingerprint}")
    if earlier is None:
        print(f"Then take in their cards: moose join --dir {shlex.quote(str(folder))} CARD...")
    elif earlier != card:
        print(f"The card has changed. The others take it with: moose join {name}.card --replace {name}")
    else:
        print("The card is the same as before, so whoever has it need do nothing.")
