"""The completeness table, from the op table."""

from __future__ import annotations

from moose_py import ops
from moose_py.dsl.define import CATALOGUE, CatalogueEntry
from moose_py.ir.dtypes import Kind

PLACEMENTS = ("Host", "Mirrored", "Replicated")
KINDS = (Kind.FLOAT, Kind.FIXED, Kind.INTEGER, Kind.BOOL)


def runs_on(entry: CatalogueEntry, kind: Kind, placement: str) -> bool:
    """An op has one definition for all placements, so only floats, which cannot be shared, make a difference."""
    return kind in entry.accepts and (kind, placement) != (Kind.FLOAT, "Replicated")


def table() -> list[list[str]]:
    """A header, and a row for each op. A cell has the initials of the placements on which the op takes that kind."""
    rows = [["Op", *(kind.capitalize() for kind in KINDS), "Also called", "Departure from NumPy or JAX"]]
    for name, entry in sorted(CATALOGUE.items()):
        cells = [" ".join(each[0] for each in PLACEMENTS if runs_on(entry, kind, each)) or "-" for kind in KINDS]
        aliases = [alias for alias, function in vars(ops).items() if function is entry.function and alias != name]
        rows.append([name, *cells, ", ".join(aliases), entry.departure])
    return rows
