"""Adds the rights that the flags of `moose join` grant to a policy, and describes rights in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moose_py.cli.onboarding.changes import Changes
from moose_py.cli.terminal import print_escaped
from moose_runtime import config
from moose_runtime.errors import ConfigurationError
from moose_runtime.worker.policy import Grant, PolicyFile, RightsTable

# What follows the `=` of each flag that takes more than a name.
_VALUES = {"deploy": "MODEL", "labels": "MODEL", "scores": "MODEL", "load": "KEY", "save": "KEY"}


class GrantFlag(NamedTuple):
    """One flag that grants a right, such as `--deploy owner=credit`."""

    flag: str
    identity: str
    subject: str  # the model or the storage key, or "" if the flag takes none


def parse_grants(flags: Mapping[str, Sequence[str] | None]) -> list[GrantFlag]:
    """Split the values that each flag was given."""
    found = []
    for flag, values in flags.items():
        for value in values or ():
            identity, _, subject = value.partition("=")
            if bool(subject) != (flag in _VALUES) or not value.isprintable():
                form = f"NAME={_VALUES[flag]}" if flag in _VALUES else "NAME"
                raise ConfigurationError(f"--{flag} takes {form}, not {value!r:.80}.")
            found.append(GrantFlag(flag, identity, subject))
    for flag, identity, model in found:
        if flag == "labels" and GrantFlag("scores", identity, model) in found:
            raise ConfigurationError(f"{identity} cannot have both --labels and --scores of {model}. Give one.")
    return found


def _is_pattern(model: str) -> bool:
    return any(character in model for character in "*?[")


def _grant_model(changes: Changes, policy: Path, granted: GrantFlag, rows: int | None, replace: bool) -> None:
    """Let an identity use a model. Terms that the policy already states change only with `replace`."""
    flag, identity, model = granted
    keys = ("identities", identity, "models", model)
    wanted: dict[str, Any] = {} if rows is None else {"rows": rows}
    if flag == "labels":
        wanted["labels_only"] = True
    rights = rights_in(changes, policy).get(identity, RightsTable())
    # An entry under a model's own name overrides the patterns, and among those the first that matches counts.
    stated = rights.models.get(model) if _is_pattern(model) else rights.grant(model)
    if stated is None and _is_pattern(model) and any(map(_is_pattern, rights.models)):
        raise ConfigurationError(
            f"{identity} has a pattern of models already, which would come before {model}. Name each model, or put the "
            f"patterns in the order that you mean in {policy}."
        )
    if flag == "labels" and stated is not None and stated.classes:
        wanted["classes"] = stated.classes
    if stated is not None and (stated.rows, stated.labels_only) == (rows, flag == "labels"):
        return
    if stated is None or (replace and model not in rights.models):
        changes.set(policy, keys, wanted)
    elif replace:
        changes.set(policy, (*keys, "rows"), rows)
        changes.set(policy, (*keys, "labels_only"), wanted.get("labels_only"))
        if flag == "scores":
            changes.set(policy, (*keys, "classes"), None)
    else:
        print(
            f"{policy} has other terms for {identity} and {model}, which are kept. `--replace {identity}` changes them."
        )


def add_grant(changes: Changes, policy: Path, granted: GrantFlag, rows: int | None, replace: bool) -> None:
    """Add one right to a policy. `rows` limits the use of a model."""
    flag, identity, subject = granted
    table = ("identities", identity)
    rights = rights_in(changes, policy).get(identity, RightsTable())
    if flag in ("run", "load", "save") and rights.programs is None:  # only a program can load or save
        changes.set(policy, (*table, "programs"), "approved")
    if flag in ("labels", "scores"):
        _grant_model(changes, policy, granted, rows, replace)
    elif flag == "repair" and not rights.repair:
        changes.set(policy, (*table, "repair"), True)
    elif flag in ("deploy", "load", "save") and subject not in getattr(rights, flag):
        changes.append(policy, (*table, flag), subject)


def rights_in(changes: Changes, policy: Path) -> dict[str, RightsTable]:
    """Return each identity's rights, as the policy will state them."""
    fields = changes.fields(policy)
    fields.pop("version", None)
    with config.about(policy):
        file: PolicyFile = config.convert(fields, PolicyFile)
    return file.identities


def _terms(model: str, grant: Grant) -> str:
    """Say on what terms an identity may use a model."""
    rows = "any number of rows" if grant.rows is None else f"{grant.rows:,} rows in all"
    return f"get {'only labels' if grant.labels_only else 'scores and labels'} from the model {model}, for {rows}"


def _phrases(rights: RightsTable) -> Iterator[str]:
    """Yield each right as the words that follow "NAME may" in a sentence."""
    if rights.programs:
        yield "run any program" if rights.programs == "any" else "run the programs that you approve"
    yield from (f"have a program load {key}" for key in rights.load)
    yield from (f"have a program save {key}" for key in rights.save)
    yield from (f"deploy, replace and remove the model {model}" for model in rights.deploy)
    yield from (_terms(model, grant) for model, grant in rights.models.items())
    if rights.acts_for_host:
        yield "supply this host's arguments and receive its outputs"
    if rights.repair:
        yield "list, repair and refresh shares, without seeing them"


def show_rights(changes: Changes, policy: Path) -> None:
    """Print all that the policy will allow, whoever has written it."""
    lines = [
        f"{name} may {phrase}" for name, rights in rights_in(changes, policy).items() for phrase in _phrases(rights)
    ]
    print(f"Under {policy}, and nothing else:" if lines else f"{policy} lets nobody start anything at your worker.")
    for line in lines:
        print_escaped(f"  {line}")
