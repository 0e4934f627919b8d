"""Says which protocol serves each kind of placement."""

from __future__ import annotations

from typing import Any

from moose_py.ir.costs import Network
from moose_py.ir.placements import HostPlacement, Placement, ReplicatedPlacement
from moose_py.protocols.clear import ClearProtocol
from moose_py.protocols.interface import Protocol
from moose_py.protocols.replicated.protocol import ReplicatedProtocol

# A new protocol is one more entry here, under the `kind` of its placement.
SECRET_PROTOCOLS: dict[str, type[Protocol[Any]]] = {ReplicatedPlacement.kind: ReplicatedProtocol}

# Ops in the clear are costed as if they ran here, so that a host follows the same algorithm as shares do.
REFERENCE_PLACEMENT = ReplicatedPlacement("shares", tuple(map(HostPlacement, "abc")))


class Protocols:
    """The protocols of one compilation, each with its cost model."""

    def __init__(self, network: Network, exact_rounding: bool) -> None:
        self._secret = {kind: each(each.cost_model(network, exact_rounding)) for kind, each in SECRET_PROTOCOLS.items()}
        self.clear = ClearProtocol(self.of(REFERENCE_PLACEMENT).costs)

    def of(self, placement: Placement) -> Protocol[Any]:
        """Return the protocol that serves `placement`."""
        return self._secret[placement.kind] if placement.is_secret else self.clear
