"""Printing the warnings about a command's input as lines on standard error."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from moose_py.cli.workers import say


@contextmanager
def printing_warnings() -> Iterator[None]:
    """Print each warning about the input once, if the block succeeds. Unknown categories are counted over all of it."""
    from moose_py.predictors.notices import InputWarning, UnknownCategoryWarning

    found: dict[Hashable, Any] = {}
    show = warnings.showwarning

    def keep(message: Any, *details: Any, **more: Any) -> None:
        if isinstance(message, UnknownCategoryWarning):
            key = message.source, message.column
            found[key] = found[key].with_later(message) if key in found else message
        elif isinstance(message, InputWarning):
            found[str(message)] = message
        else:
            show(message, *details, **more)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = keep
        yield
    for warning in found.values():
        say(f"Warning: {warning}")
