"""The table of kernels that a physical graph may name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel(NamedTuple):
    run: Callable[..., Any]  # takes the inputs by position and the attributes by name, and changes neither
    exact: bool  # gives the same bits on every call and every machine, so that any host may compute it


KERNELS: dict[str, Kernel] = {}


def kernel(name: str, *, exact: bool = True) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        if name in KERNELS:
            raise ValueError(f"kernel {name} is defined twice")
        KERNELS[name] = Kernel(function, exact)
        return function

    return register
