"""`moose deploy` and `moose models`, which put models on a cluster and manage their versions."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from moose_py.cli.files import RowFile, check_not_an_input
from moose_py.cli.notices import saying_warnings
from moose_py.cli.scripts import file_of
from moose_py.cli.sources import load_predictor
from moose_py.cli.workers import compile_kernels, print_rows, say
from moose_py.deployment.old_versions import CURE
from moose_py.ir.text import printable
from moose_py.predictors import connect


def run(
    model: str,
    name: str,
    cluster: Path,
    private: bool,
    dtype: str | None,
    sample: Path | None,
    columns: list[str] | None,
    id_column: str | None,
    last_row_is_data: bool,
    plan: Path | None,
    **sizes: Any,
) -> None:
    """Deploy a model, or write its plan, and print what that makes public. `sizes` are `pad` and `batch_sizes`."""
    if plan:
        check_not_an_input(plan, file_of(model), sample, cluster)
    with connect(cluster) as runtime, saying_warnings():
        predictor = load_predictor(model, dtype, private)
        predictor = predictor.variant(columns=columns) if columns else predictor
        rows = (
            RowFile(sample, predictor.interface.client, None, id_column, last_row_is_data).read().x if sample else None
        )
        compile_kernels()
        show = partial(print, flush=True)
        deployment = runtime.deploy(predictor, name, private=private, sample=rows, plan=plan, review=show, **sizes)
    print(f"Wrote the programs of {name} to {plan}." if plan else f"Deployed {name}, version {deployment.version[:8]}.")


def manage(cluster: Path, action: str, name: str, version: str | None) -> None:
    """Carry out `moose models rollback` or `remove`, or else list the models."""
    with connect(cluster) as runtime:
        if action == "rollback":
            print(f"Version {runtime.rollback(name, version)[:8]} of {name} is live.")
        elif action == "remove":
            runtime.remove(name, version)
            print(f"Removed version {version} of {name}." if version else f"Removed {name}.")
        elif listings := runtime.models(name):
            weights = {True: "private", False: "public", None: ""}
            rows = [[each.name, each.version[:8], each.state, each.created, weights[each.private]] for each in listings]
            print_rows([["name", "version", "state", "deployed (UTC)", "weights"], *rows])
            for fault in runtime.model_faults(name):
                say(printable(f"{fault.party}: {fault.message}"))
            if old := runtime.old_versions(name):
                for line in (*old, CURE):
                    say(printable(str(line)))
        else:
            print(f"No model is deployed{f' as {name}' if name else ''}.")
