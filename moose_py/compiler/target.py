"""The choices that change what a computation compiles to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from moose_runtime.errors import ConfigurationError


@dataclass(frozen=True)
class Target:
    """How to round, and what kind of network joins the parties.

    Stochastic rounding is unbiased and cheap. Exact rounding goes to the nearest step, costs a comparison,
    and gives the same bits on every placement.
    """

    rounding: Literal["stochastic", "exact"] = "stochastic"
    network: Literal["lan", "wan"] = "lan"

    def __post_init__(self) -> None:
        if self.rounding not in ("stochastic", "exact"):
            raise ConfigurationError(f'rounding is "stochastic" or "exact", not {self.rounding!r}.')
        if self.network not in ("lan", "wan"):
            raise ConfigurationError(f'network is "lan" or "wan", not {self.network!r}.')

    def __str__(self) -> str:
        return f"rounding={self.rounding} network={self.network}"
