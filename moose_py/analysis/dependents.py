"""Finds what depends on some values. `ir.graph.needed_by` looks the other way."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, TypeVar


class _HasInputs(Protocol):
    @property
    def inputs(self) -> Iterable[object]: ...


T = TypeVar("T", bound=_HasInputs)


def with_dependents(sources: Iterable[T], values: Iterable[T]) -> set[T]:
    """Return `sources`, and those `values` that depend on one of them. Each value comes after its inputs."""
    found = set(sources)
    for value in values:
        if not found.isdisjoint(value.inputs):
            found.add(value)
    return found
