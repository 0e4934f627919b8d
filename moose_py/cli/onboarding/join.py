"""`moose join` takes in other organisations' cards, and grants them rights at this one's worker.

A card's authority is filed as `trusted/NAME.pem`, where it vouches for that name alone. Its address goes into the
worker's peers and the cluster file. A running worker notices all of these by itself.
"""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from moose_py.cli.onboarding.cards import Card, read_card
from moose_py.cli.onboarding.changes import Changes
from moose_py.cli.onboarding.grants import GrantFlag, add_grant, rights_in, show_rights
from moose_py.cli.onboarding.organisation import Organisation
from moose_py.cli.terminal import confirmed, print_escaped
from moose_py.client.processes import parties_among
from moose_py.ir.text import printable
from moose_runtime.errors import ConfigurationError, RefusedError
from moose_runtime.transport.tls import pem
from moose_runtime.transport.tls.certificates import Credentials

Authorities = dict[str, list[x509.Certificate]]  # by the name that they vouch for


def _read_cards(files: Sequence[Path]) -> list[Card]:
    """Return the cards in the order of their names. One that is given twice counts once."""
    found: dict[str, tuple[Card, Path]] = {}
    for file in files:
        card = read_card(file)
        first, first_file = found.setdefault(card.name, (card, file))
        if first != card:
            both = printable(f"{first_file} ({first.fingerprint}) and {file} ({card.fingerprint})")
            raise ConfigurationError(f"{both} are different cards for {card.name}. Ask which is right, and give that.")
    return [found[name][0] for name in sorted(found)]


def _subject_of(authority: x509.Certificate) -> list[list[str]]:
    """Return an authority's subject as TLS compares it, which ignores case and spacing."""
    return [str(attribute.value).casefold().split() for attribute in authority.subject]


def _resemble(first: x509.Certificate, second: x509.Certificate) -> bool:
    """Say whether two authorities have the same key or the same subject, so that TLS could take one for the other."""
    with suppress(ValueError, UnsupportedAlgorithm):  # a key of a type that no card can have
        if first.public_key() == second.public_key():
            return True
    return _subject_of(first) == _subject_of(second)


def _check_authority_is_its_own(card: Card, known: Authorities) -> None:
    """Refuse a card whose authority resembles one that is trusted for another name."""
    for name, authorities in known.items():
        if name != card.name and any(_resemble(card.authority, other) for other in authorities):
            raise ConfigurationError(
                f"The card of {card.name} has the authority of {printable(name)}, or one of the same name, so one "
                "could pass for the other. Each needs its own, from `moose init` in a folder of its own."
            )


def _enter_address(changes: Changes, file: Path, table: str, card: Card, replace: bool) -> None:
    """Enter a card's address in a table of workers. One that is there already changes only with `replace`."""
    addresses = changes.fields(file).get(table, {})
    present = addresses.get(card.name)
    if present == card.address:
        return
    if present is not None and not replace:
        print_escaped(f"    {file} keeps {present} for it. `--replace {card.name}` follows the card.")
        return
    for name, address in addresses.items():
        if address == card.address:
            clash = printable(f"{card.name} and {name} cannot both be at {address}.")
            raise ConfigurationError(f"{clash} One needs a card with another --address.")
    # Three parties hold a model's shares in the order of the cluster file, so that must be the same for all.
    changes.set_in_order(file, table, card.name, card.address)


def _names_in_use(changes: Changes, organisation: Organisation) -> set[str]:
    """Return the names to which the settings give an address or a right, whether or not a card has brought them."""
    names = {*changes.fields(organisation.worker_file).get("peers", ())}
    names.update(changes.fields(organisation.cluster_file).get("workers", ()))
    return names.union(rights_in(changes, organisation.policy)) if organisation.policy else names


def _take_card(
    changes: Changes, organisation: Organisation, own: Credentials, card: Card, known: Authorities, replace: bool
) -> None:
    """Trust a card's authority for its name, enter its address, and print what it says."""
    is_known = card.authority in known.get(card.name, ())
    if card.name == own.name and not is_known:
        raise ConfigurationError(f"A card has your name, {own.name}, and not your authority. It is old, or not yours.")
    if card.name in known and not (is_known or replace):
        raise ConfigurationError(
            f"Another authority is already trusted for {card.name}. If {card.name} confirms the new fingerprint, "
            f"{card.fingerprint}, add `--replace {card.name}`."
        )
    takes_over = card.name not in known and card.name in _names_in_use(changes, organisation)
    if takes_over and not replace:
        raise ConfigurationError(
            f"Your settings already have a {card.name}, whose place and rights this card would take. If {card.name} "
            f"confirms its fingerprint, {card.fingerprint}, add `--replace {card.name}`."
        )
    if card.name == own.name:
        print(f"  {card.name}  {card.fingerprint}  your own")
        return
    role = f"a worker at {card.address}" if card.address else "a caller, with no worker"
    if is_known:
        state = "trusted already"
    else:
        _check_authority_is_its_own(card, known)
        state = "REPLACES the one that you have" if card.name in known or takes_over else "new"
        known[card.name] = [card.authority]
        changes.write({own.folder / pem.TRUSTED / f"{card.name}.pem": card.authority_pem})
    print(f"  {card.name}  {card.fingerprint}  {role}; {state}")
    for file, table in ((organisation.worker_file, "peers"), (organisation.cluster_file, "workers")):
        if changes.read(file) is not None:
            _enter_address(changes, file, table, card, replace)


def _grant(
    changes: Changes,
    organisation: Organisation,
    grants: Sequence[GrantFlag],
    rows: int | None,
    known: Authorities,
    replace: Collection[str],
) -> None:
    """Add the rights that the flags name to the policy, and print all that it then allows."""
    if organisation.policy is None:
        if grants:
            raise ConfigurationError(
                f"Only a party grants rights, and {organisation.folder} has no worker with a policy."
            )
        return
    for granted in grants:
        if granted.identity not in (*known, *rights_in(changes, organisation.policy)):
            raise ConfigurationError(f"--{granted.flag} names {granted.identity!r:.80}, whose card you have not given.")
        add_grant(changes, organisation.policy, granted, rows, granted.identity in replace)
    show_rights(changes, organisation.policy)


def _warn_unless_three_parties(changes: Changes, cluster_file: Path) -> None:
    """Say if the cluster file will have too few workers for a model, or too many to tell which are its parties."""
    workers = list(changes.fields(cluster_file).get("workers", ()))
    try:
        parties_among(workers)
    except ConfigurationError:
        advice = " Delete the others' lines there before you predict." if len(workers) > 3 else ""
        print_escaped(f"A model needs three workers, and {cluster_file} has {', '.join(workers) or 'none'}.{advice}")


def _show_next_step(organisation: Organisation) -> None:
    """Say which command comes next."""
    cluster_file, worker_file = organisation.cluster_file, organisation.worker_file
    if organisation.runs_worker:
        print(f"Start the worker, unless it is running: moose worker --config {shlex.quote(str(worker_file))}")
    else:
        print(f"See whether the workers are ready: moose status --cluster {shlex.quote(str(cluster_file))}")


def run(
    files: Sequence[Path],
    folder: Path,
    grants: Sequence[GrantFlag],
    rows: int | None,
    replace: Collection[str],
    yes: bool,
) -> None:
    """Show what the cards and the flags would change, ask, and then change it."""
    organisation, changes = Organisation(folder), Changes(folder)
    if organisation.certs is None:
        raise ConfigurationError(f"{folder.absolute()} has no settings. Run `moose init NAME` first, or give --dir.")
    if rows is not None and not any(each.flag in ("labels", "scores") for each in grants):
        raise ConfigurationError("--rows goes with --labels or --scores.")
    own, cards = Credentials.load(organisation.certs, organisation.name), _read_cards(files)
    if unused := set(replace) - {card.name for card in cards} - {each.identity for each in grants}:
        raise ConfigurationError(f"--replace names {min(unused)!r:.80}, for whom no card or right is given.")
    trusted = {**own.trusted, own.name: own.authority}
    known = {name: x509.load_pem_x509_certificates(authorities) for name, authorities in trusted.items()}

    if cards:
        print("Compare each fingerprint with its sender, by another route than the card took:")
    for card in cards:
        _take_card(changes, organisation, own, card, known, card.name in replace)
    _grant(changes, organisation, grants, rows, known, replace)
    if not changes.paths:
        print("Nothing has changed.")
        return
    _warn_unless_three_parties(changes, organisation.cluster_file)
    if not (yes or confirmed("Is all of this right?")):
        raise RefusedError("Nothing has changed.")
    changes.commit()
    print(f"Saved in {folder.resolve()}.")
    _show_next_step(organisation)
