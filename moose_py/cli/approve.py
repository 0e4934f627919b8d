"""`moose approve`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from moose_py.cli.workers import compile_kernels, in_bytes
from moose_py.compiler.program import Program
from moose_py.debug.exposure import exposures
from moose_py.dsl.boundary import CALLER
from moose_py.ir.text import printable
from moose_py.predictors import plan_file
from moose_py.predictors.deployed import label_outputs
from moose_py.predictors.plans import check_graph
from moose_runtime.errors import InputError, RefusedError
from moose_runtime.worker import approvals
from moose_runtime.worker.approvals import Approval
from moose_runtime.worker.policy import Policy

_VERBS = {"argument": "supplies", "output": "gets", "load": "loads", "save": "saves"}


def _read(path: Path) -> tuple[str, list[Program]]:
    try:
        with open(path, "rb") as file:
            is_plan = file.read(len(plan_file.MAGIC)) == plan_file.MAGIC
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return plan_file.read(path) if is_plan else ("", [Program.load(path)])


def _approval(program: Program, model: str, note: str) -> Approval:
    if not model:
        return Approval(program.digest.hex(), note)
    graph = check_graph(program.logical, [host for host in program.graphs if host != CALLER.name])
    rows = max([1, *(node.type.shape[0] for node in graph.named("argument").values() if node.type.shape)])
    return Approval(program.digest.hex(), note, model, rows, label_outputs(graph) == list(graph.named("output")))


def _facts(program: Program, approval: Approval) -> Iterator[str]:
    scope = f", for {approval.rows} rows{', labels only' * approval.labels_only}" if approval.model else ""
    yield f"Program {approval.digest[:12]}{scope}: {program.rounds} rounds, {in_bytes(program.bytes_sent)}"
    yield f"  among {', '.join(program.graphs)}"
    for node in program.logical.nodes:
        verb = _VERBS.get(node.op.removesuffix("_shares"))
        if verb and not (approval.model and node.op == "load_shares"):
            name = node.attributes.get("name", node.attributes.get("key"))
            hosts = "/".join(node.placement.hosts)
            yield f"  {hosts} {verb} {'shares of ' * node.op.endswith('_shares')}{name!r}, {node.type}"
    for exposure in exposures(program):
        if exposure.origin is not None or not approval.model:
            yield f"  {exposure}{f'   ({exposure.location})' if exposure.location.file else ''}"


def _confirmed(question: str) -> bool:
    if not sys.stdin.isatty():
        raise RefusedError("There is no terminal to ask at. Read the above, and then add --yes.")
    return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")


def run(path: Path, policy: Path, yes: bool, revoke: bool) -> None:
    Policy.read(policy)
    compile_kernels()
    model, programs = _read(path)
    found, file = [_approval(program, model, path.name) for program in programs], approvals.beside(policy)
    what = f"{len(found)} programs for the model {model}" if model else f"the program {found[0].digest[:12]}"
    if revoke:
        approvals.record(file, revoked=found)
        return print(f"Revoked {what} in {file}.")
    for program, approval in zip(programs, found, strict=True):
        print("\n".join(map(printable, _facts(program, approval))))
    print("Each party's graph is what the logical graph compiles to. Nobody learns more, beyond graphs and shapes.")
    if not (yes or _confirmed(f"Approve {what}?")):
        raise RefusedError("Nothing is approved.")
    approvals.record(file, found)
    return print(f"Approved {what} in {file}.")
