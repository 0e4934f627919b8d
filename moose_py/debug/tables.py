"""Figures and tables, as text and as HTML. What comes from the user's code or model is escaped here."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rich.filesize import decimal as in_bytes

from moose_py.ir.text import printable

__all__ = ["ReportTable", "clipped", "escaped", "figure", "in_bytes", "in_seconds"]


def escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def clipped(text: object, width: int) -> str:
    line = printable(str(text))
    return line if len(line) <= width else line[: width - 3] + "..."


def figure(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def in_seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


@dataclass(frozen=True)
class ReportTable:
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # the columns that are set to the right

    def __str__(self) -> str:
        rows = [[clipped(cell, 100) for cell in row] for row in (self.head, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "".join(f"  {{:{'>' if n in self.numeric else '<'}{width or ''}}}" for n, width in enumerate(widths))
        return "\n".join(layout.format(*row).rstrip() for row in rows)

    def html(self, bars: Sequence[float] = ()) -> str:
        """`bars` gives each row one, of a length from 0 to 1."""

        def cells(tag: str, row: Sequence[str]) -> str:
            kinds = ("n" * (number in self.numeric) for number in range(len(row)))
            return "".join(f'<{tag} class="{kind}">{escaped(x)}</{tag}>' for kind, x in zip(kinds, row, strict=True))

        ends = [f'<td width="25%"><div class="bar" style="width:{each:.1%}"></div></td>' for each in bars]
        body = "".join(f"<tr>{cells('td', row)}{end}</tr>" for row, end in zip_longest(self.rows, ends, fillvalue=""))
        return f"<table><thead><tr>{cells('th', self.head)}{'<th></th>' * bool(bars)}</tr></thead>{body}</table>"
