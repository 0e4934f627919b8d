"""Takes a secret out of its placement: to one host in the clear, or to three other parties as shares."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from operator import add

from moose_py.protocols.circuit import Wire
from moose_py.protocols.replicated import shares
from moose_py.protocols.replicated.shares import Shared, Trio, share


def _terms(trio: Trio, parts: Sequence[Wire]) -> dict[str, Wire]:
    """Return the sum of `parts` as one term for each of the fewest parties that between them know all parts."""
    parts = [part for part in parts if not part.is_zero]
    groups = (group for size in range(4) for group in combinations(trio, size))
    group = next(group for group in groups if all(any(map(part.known_to, group)) for part in parts))
    terms: dict[str, Wire] = {}
    for part in parts:
        host = next(filter(part.known_to, group))
        terms[host] = terms[host] + part if host in terms else part
    return terms


def reveal(x: Shared, receiver: str) -> Wire:
    """Open a secret to `receiver` alone. One round, and k bits from each of one to three senders.

    Every two senders hide their terms under a stream that cancels, so the receiver learns only the sum.
    """
    terms = _terms(x.trio, [part for part in x.parts if not part.known_to(receiver)])
    for one, other in combinations(terms, 2):
        hidden = shares.mask(x.circuit, [one, other], x.layout)
        terms[one], terms[other] = terms[one] + hidden, terms[other] - hidden
    known = [part for part in x.parts if part.known_to(receiver)]
    return reduce(add, [*known, *(term.sent(sender, receiver) for sender, term in terms.items())]).only(receiver)


def reshare(x: Shared, trio: Trio) -> Shared:
    """Move a secret to three other parties, or to the same in other roles. Each term is shared anew, in one round."""
    if trio == x.trio:
        return x
    nothing = Shared.of_pair(trio, x.circuit.zeros(x.layout))
    return reduce(add, (share(trio, host, term) for host, term in _terms(x.trio, x.parts).items()), nothing)
