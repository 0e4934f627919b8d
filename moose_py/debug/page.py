"""Shows the debugger's findings as HTML, from the templates in `templates/`, and saves them to files."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from moose_py.debug.tables import clipped
from moose_py.ir.text import printable
from moose_runtime.durable import replacing
from moose_runtime.errors import InputError

if TYPE_CHECKING:
    from jinja2 import Environment


def _as_text(value: object) -> object:
    """Write out the control characters of a value that goes into a page, unless it is a template's own markup."""
    return value if hasattr(value, "__html__") else printable(str(value))


@cache
def _environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    # Names and source lines come from the user's code or model, so every value is escaped.
    environment = Environment(
        loader=PackageLoader("moose_py.debug"),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["clipped"] = clipped
    return environment


def render(template: str, **values: Any) -> str:
    """Return the HTML of a template, in which all `values` stay text."""
    return _environment().get_template(template).render(values)


class Presentable(ABC):
    """Findings that show as HTML in a notebook, and can be saved as a page or as a graph."""

    name: str
    _template: ClassVar[str]

    @abstractmethod
    def _template_values(self) -> dict[str, Any]:
        """Return what the template shows, apart from the name."""

    @abstractmethod
    def dot(self) -> str:
        """Return the graph in Graphviz's DOT language."""

    def _repr_html_(self) -> str:
        return render(self._template, name=self.name, **self._template_values())

    def html(self) -> str:
        """Return a whole page of HTML, which has no script and refers to nothing outside itself."""
        return render("page.html", fragment=self._template, name=self.name, **self._template_values())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page or the graph to a file.

        Args:
            path: A name that ends in `.html` for the page, or in `.dot` or `.gv` for the graph.

        Raises:
            InputError: If the name has another ending, or the file cannot be written.
        """
        forms = {".html": self.html, ".htm": self.html, ".dot": self.dot, ".gv": self.dot}
        if (form := forms.get(Path(path).suffix.lower())) is None:
            raise InputError(f"{path} must end in .html, or for Graphviz in .dot.")
        try:
            with replacing(Path(path)) as file:
                file.write(form().encode())
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from None
