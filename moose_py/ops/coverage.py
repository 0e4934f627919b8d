"""The coverage table says on which dtypes and placements each public op runs. `moose ops` and the docs show it."""

from __future__ import annotations

from moose_py import ops
from moose_py.dsl.define import CATALOGUE, CatalogueEntry
from moose_py.ir.dtypes import Kind

PLACEMENTS = ("Host", "Mirrored", "Replicated")
KINDS = (Kind.FLOAT, Kind.FIXED, Kind.INTEGER, Kind.BOOL)


def runs_on(entry: CatalogueEntry, kind: Kind, placement: str) -> bool:
    """Return whether an op takes a kind of dtype on a placement. Only floats, which cannot be shared, depend on it."""
    return kind in entry.accepts and (kind, placement) != (Kind.FLOAT, "Replicated")


def table() -> list[list[str]]:
    """Return a header and a row for each op. A cell has the initials of the placements on which it takes that kind."""
    rows = [["Op", *(kind.capitalize() for kind in KINDS), "Also called", "Departure from NumPy or JAX"]]
    for name, entry in sorted(CATALOGUE.items()):
        cells = [" ".join(each[0] for each in PLACEMENTS if runs_on(entry, kind, each)) or "-" for kind in KINDS]
        aliases = [alias for alias, function in vars(ops).items() if function is entry.function and alias != name]
        rows.append([name, *cells, ", ".join(aliases), entry.departure])
    return rows
