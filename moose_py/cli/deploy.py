"""`moose deploy` and `moose models`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from moose_py.cli.files import read_inputs
from moose_py.cli.notices import saying_warnings
from moose_py.cli.predict import load_predictor
from moose_py.cli.scripts import file_of
from moose_py.cli.workers import compile_kernels, print_rows, say
from moose_py.deployment.old_versions import CURE
from moose_py.ir.text import printable
from moose_py.predictors import connect
from moose_runtime.errors import InputError


def run(
    model: str,
    name: str,
    cluster: Path,
    private: bool,
    dtype: str | None,
    sample: Path | None,
    columns: list[str] | None,
    carried: str | None,
    sizes: Mapping[str, Any],
    plan: Path | None,
    last_row_is_data: bool = False,
) -> None:
    if (
        plan
        and plan.exists()
        and any(each and each.exists() and plan.samefile(each) for each in (file_of(model), sample, cluster))
    ):
        raise InputError(f"{plan} is one of the inputs, and would be lost.")
    with connect(cluster) as runtime, saying_warnings():
        predictor = load_predictor(model, dtype, private)
        predictor = predictor.variant(columns=columns) if columns else predictor
        rows = read_inputs(sample, predictor.interface.client, None, carried, last_row_is_data)[0] if sample else None
        compile_kernels()
        show = partial(print, flush=True)
        deployment = runtime.deploy(predictor, name, private=private, sample=rows, plan=plan, review=show, **sizes)
    print(f"Wrote the programs of {name} to {plan}." if plan else f"Deployed {name}, version {deployment.version[:8]}.")


def manage(cluster: Path, action: str, name: str, version: str | None) -> None:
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
