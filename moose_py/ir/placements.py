"""Where a value lives."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ClassVar, Self

from moose_py.errors import TraceError

NAME = re.compile(r"\w[\w.-]{0,127}")

_STAND_IN_SUFFIX = ".on-host"

_GROUP_KINDS: dict[str, type[GroupPlacement]] = {}
_entered: ContextVar[tuple[Placement, ...]] = ContextVar("placements", default=())


@dataclass(frozen=True, repr=False)
class Placement:
    """Use it in a `with` block to run ops on it."""

    kind: ClassVar[str]
    is_secret: ClassVar[bool] = False  # whether its hosts hold shares of each value, and not the value
    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not NAME.fullmatch(self.name):
            raise TraceError(f"{self.name!r} cannot name a placement: use letters, digits, '_', '-' and '.'.")

    @property
    def hosts(self) -> tuple[str, ...]:
        return (self.name,)

    def renamed(self, roles: Mapping[str, str]) -> Placement:
        return HostPlacement(roles.get(self.name, self.name))

    def __repr__(self) -> str:
        return f"{self.kind} {self.name}"

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])


class HostPlacement(Placement):
    """One machine, in the clear."""

    kind = "host"


@dataclass(frozen=True, repr=False)
class GroupPlacement(Placement):
    """A placement on three hosts. A subclass names its `kind`, and a graph's stored forms can then hold it."""

    players: tuple[HostPlacement, ...]

    def __init_subclass__(cls) -> None:
        _GROUP_KINDS[cls.kind] = cls

    def __post_init__(self) -> None:
        super().__post_init__()
        hosts = {player for player in self.players if isinstance(player, HostPlacement)}
        if len(hosts) != 3 or len(self.players) != 3:
            raise TraceError(f"`{self.name}` needs three different host placements, not {list(self.players)}.")

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(player.name for player in self.players)

    def renamed(self, roles: Mapping[str, str]) -> Placement:
        return type(self)(self.name, tuple(HostPlacement(roles.get(host, host)) for host in self.hosts))

    def __repr__(self) -> str:
        return f"{self.kind} {self.name}({', '.join(self.hosts)})"


class MirroredPlacement(GroupPlacement):
    """Three hosts, in the clear, bit for bit the same."""

    kind = "mirrored"


class ReplicatedPlacement(GroupPlacement):
    """Three hosts, with 2-out-of-3 secret shares."""

    kind = "replicated"
    is_secret = True


def host_placement(name: str) -> HostPlacement:
    return HostPlacement(name)


def mirrored_placement(name: str, players: Sequence[HostPlacement]) -> MirroredPlacement:
    return MirroredPlacement(name, tuple(players))


def replicated_placement(name: str, players: Sequence[HostPlacement]) -> ReplicatedPlacement:
    return ReplicatedPlacement(name, tuple(players))


def make_placement(kind: str, name: str, players: Sequence[str]) -> Placement:
    """From the parts that the text and protobuf forms hold."""
    if kind == HostPlacement.kind and not players:
        return HostPlacement(name)
    if kind in _GROUP_KINDS:
        return _GROUP_KINDS[kind](name, tuple(map(HostPlacement, players)))
    raise TraceError(f"`{kind} {name}` is not a placement.")


def host_name(host: str | Placement) -> str:
    if isinstance(host, Placement) and not isinstance(host, HostPlacement):
        raise TraceError(f"A host is needed here, not {host}.")
    return (host if isinstance(host, HostPlacement) else HostPlacement(host)).name


def stand_in(name: str) -> HostPlacement:
    """A host for debugging, which only the local runtime plays."""
    return HostPlacement(name[: 128 - len(_STAND_IN_SUFFIX)] + _STAND_IN_SUFFIX)


def is_stand_in(host: str) -> bool:
    return host.endswith(_STAND_IN_SUFFIX)


OBSERVER = stand_in("moose.observer")  # receives the values that a person asks to see


def innermost_placement() -> Placement | None:
    return next(reversed(_entered.get()), None)


def get_current_placement() -> Placement:
    """The placement of the innermost `with` block."""
    if (placement := innermost_placement()) is None:
        raise TraceError("This op has no placement. Put it in a `with placement:` block, or pass placement=.")
    return placement
