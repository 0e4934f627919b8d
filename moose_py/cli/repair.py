"""The commands `moose repair` and `moose refresh`, which have the workers deal new shares."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from moose_py.cli.terminal import print_escaped
from moose_py.client import repairs
from moose_py.client.cluster import connect


def _report(steps: Iterable[str], advice: str, if_none: str) -> None:
    """Print each step as it is done. The advice holds for those even if a later step fails."""
    any_done = False
    try:
        for step in steps:
            print_escaped(step)
            any_done = True
    finally:
        if any_done:
            print(advice, flush=True)
    if not any_done:
        print(if_none)


def repair(cluster: Path, party: str) -> None:
    advice = "All three parties now have new shares of these, and need new backups."
    with connect(cluster) as runtime:
        _report(repairs.repair(runtime, party), advice, f"{party} lacks nothing that the other parties have.")


def refresh(cluster: Path, keys: Sequence[str], models: Sequence[str]) -> None:
    advice = "All three parties now need new backups. Destroy the old ones: any two of those still give the secrets."
    with connect(cluster) as runtime:
        _report(repairs.refresh(runtime, keys, models), advice, "There are no shares to refresh.")
