"""`moose run`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np

from moose_py.artifacts.program import Program
from moose_py.cli.files import write_results
from moose_py.cli.notices import saying_warnings
from moose_py.cli.request import Request
from moose_py.cli.sources import LoadedSource, check_storage_hosts, for_hosts, load
from moose_py.cli.workers import in_bytes, report, say
from moose_py.client.cluster import connect
from moose_py.client.dry_runs import DryRun
from moose_py.client.processes import PARTIES, LocalWorkers
from moose_py.client.remote import GrpcMooseRuntime
from moose_py.client.runtime import CLIENT, Result, Runtime
from moose_py.debug.hosting import HostRuntime, on_host
from moose_py.debug.subject import Bench
from moose_py.deployment import dry_runs
from moose_py.dsl.computation import Computation
from moose_py.ir.placements import is_stand_in
from moose_py.ir.text import printable
from moose_py.predictors import Predictor
from moose_runtime.durable import replacing
from moose_runtime.errors import ConfigurationError, DomainError, InputError, RangeError, RefusedError

_MOST_WORKERS = 16


class Hosting(NamedTuple):
    numbers: Any
    placements: Sequence[str] | None

    @classmethod
    def of(cls, wanted: bool, numbers: str | None, placements: Sequence[str] | None) -> Hosting | None:
        if not wanted and (numbers or placements):
            raise ConfigurationError("--numbers and --move go with --on-host.")
        return cls(str(numbers or "fixed"), placements or None) if wanted else None


def _check_storage(program: Program, folders: Mapping[str, str]) -> None:
    for node in program.logical.nodes:
        if node.op in ("save", "save_shares") and (lost := [x for x in node.placement.hosts if x not in folders]):
            say(f"{lost[0]} saves {node.attributes['key']!r}, which is not kept without --storage {lost[0]}=DIR.")
            return


def _on_host(job: LoadedSource, folders: Mapping[str, str], hosting: Hosting) -> Result:
    if isinstance(job.what, Predictor):
        runtime = HostRuntime(numbers=hosting.numbers, placements=hosting.placements, target=job.target)
        return job.what.run(job.arguments, runtime)
    result = Bench(folders, job.target).run(on_host(job.what, *hosting), **job.arguments)
    _check_storage(result.program, folders)
    return result


def _is_all_ours(job: LoadedSource) -> bool:
    """Whether it is a module, or a program whose inputs are all the caller's arguments."""
    if not isinstance(job.what, Program):
        return job.rebuild is not None
    entries = [node for node in job.what.logical.nodes if node.op in ("argument", "load", "load_shares")]
    return all(node.op == "argument" and node.placement.name == CLIENT for node in entries)


def _rehearse(job: LoadedSource) -> None:
    """Shares cannot notice an overflow, but a caller who holds all the inputs can."""
    assert not isinstance(job.what, Predictor)
    try:
        Bench({}, job.target).run(on_host(job.what), **job.arguments)
    except RangeError as error:
        cure = "Give --dtype" if job.rebuild else "Compile it in that dtype"
        error.party, error.private = None, f"{error.private} {cure}, or if the value is unused, --unchecked."
        raise
    except DomainError as error:  # the value may never reach a result
        error.party = None
        if "max_iterations" in error.message:  # shares would return the loop's unfinished state
            raise
        say(f"Warning: {error}\nShares give 0 there, and later ops are not checked for overflow.")


@contextmanager
def _processes(hosts: Iterable[str], folders: Mapping[str, str], job: LoadedSource) -> Iterator[Runtime]:
    names = [host for host in hosts if host != CLIENT]
    if any(map(is_stand_in, names)):
        raise RefusedError("This computation is moved to Host, so it runs only with --on-host.")
    if len(names) > _MOST_WORKERS:
        raise ConfigurationError(f"It has {len(names)} hosts, and at most {_MOST_WORKERS} are started. Use --cluster.")
    with ExitStack() as stack:
        storage = {host: folder for host, folder in folders.items() if host != CLIENT}
        addresses = stack.enter_context(LocalWorkers(names, storage=storage)).addresses if names else {}
        yield stack.enter_context(GrpcMooseRuntime(addresses, target=job.target, storage=folders.get(CLIENT)))


def _locally(job: LoadedSource, folders: Mapping[str, str]) -> Result:
    if isinstance(job.what, Predictor):
        with _processes(PARTIES, {}, job) as runtime:
            return job.what.run(job.arguments, runtime)
    program, bench = job.what, Bench(folders, job.target)
    arguments = job.arguments if isinstance(program, Program) else program.bind(**job.arguments)
    program = program if isinstance(program, Program) else bench.compile(program, **arguments)
    _check_storage(program, folders)
    with _processes(program.graphs, folders, job) as runtime:
        return runtime.run(program, **arguments)


def _on_cluster(job: LoadedSource, cluster: Path) -> Result:
    with connect(cluster, target=job.target) as runtime:
        if isinstance(job.what, Predictor):
            return job.what.run(job.arguments, runtime)
        what = for_hosts(job, job.what, runtime.identities) if isinstance(job.what, Computation) else job.what
        return runtime.run(what, **job.arguments)


def _with_rehearsal(found: DryRun, job: LoadedSource) -> DryRun:
    """Add what would stop the rehearsal with which a run begins."""
    has_bad_values = any(isinstance(each, InputError | RangeError | DomainError) for each in found.problems)
    if has_bad_values or not found.knows_programs:
        note = "Whether an op would overflow, which is rehearsed only once the arguments are right."
        return replace(found, unchecked=[*found.unchecked, note])
    try:
        _rehearse(job)
    except (RangeError, DomainError) as error:
        return replace(found, problems=[*found.problems, error])
    return found


def _dry_run(request: Request, cluster: Path | None, unchecked: bool) -> DryRun:
    """Without a cluster there is no policy, so this checks the arguments and the storage folders."""
    job = load(request)
    storage: Mapping[str, Any] = {party: {} for party in PARTIES} if job.is_imported else request.folders
    with connect(cluster, target=job.target) if cluster else Bench(storage, job.target) as runtime:
        if isinstance(job.what, Predictor):
            return dry_runs.of_predictor(job.what, [job.arguments], runtime)
        what = job.what
        if cluster and isinstance(what, Computation):
            what = for_hosts(job, what, runtime.identities)
        found = runtime.dry_run(what, **job.arguments)
    if found.knows_programs:  # or it may have only the stage before a `select`
        request.check_hosts(found.programs[-1].graphs)
    return _with_rehearsal(found, job) if _is_all_ours(job) and not unchecked else found


def _print(outputs: Mapping[str, Any]) -> None:
    for name, value in outputs.items():
        start = f"{printable(name)} = "
        print(start + np.array2string(np.asarray(value), 120, prefix=start, threshold=10_000))


def _write(path: Path, outputs: Mapping[str, Any]) -> None:
    if path.suffix.lower() == ".csv":
        write_results(path, outputs, {})
        return
    arrays = {name: np.asarray(each) for name, each in outputs.items()}
    arrays = {name: each.astype(str) if each.dtype == object else each for name, each in arrays.items()}
    if path.suffix.lower() == ".npy" and len(arrays) != 1:
        raise InputError(f"A .npy file holds one array, and there are {len(arrays)} outputs. Use .npz.")
    try:
        with replacing(path) as file:
            if path.suffix.lower() == ".npy":
                np.save(file, next(iter(arrays.values())))
                return
            with ZipFile(file, "w") as archive:  # and not np.savez, which takes some names for its own options
                for name, array in arrays.items():
                    member = printable(name).replace("/", "_").replace("\\", "_")  # which is no path, once unzipped
                    while f"{member}.npy" in archive.NameToInfo:
                        member += "_"
                    with archive.open(f"{member}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, array)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def run(request: Request, cluster: Path | None, hosting: Hosting | None, output: Path | None, unchecked: bool) -> None:
    if cluster and hosting:
        raise RefusedError("--on-host runs in this process, on data that you hold, and so never on a cluster.")
    if cluster and request.storage:
        raise ConfigurationError("A cluster's workers have their own storage, so --storage is not for them.")
    request.check_destination(output, ".npz", ".npy", ".csv")
    if request.is_dry_run:
        if hosting:
            raise ConfigurationError("--dry-run runs nothing, so it does not go with --on-host.")
        with redirect_stdout(sys.stderr), saying_warnings():
            found = _dry_run(request, cluster, unchecked)
        report(found)
        return
    folders = request.folders
    with redirect_stdout(sys.stderr), saying_warnings():  # where watches show, and the user's own prints
        job = load(request)
        check_storage_hosts(request, job)
        if hosting:
            result = _on_host(job, folders, hosting)
        else:
            if _is_all_ours(job) and not unchecked:
                _rehearse(job)
            result = _on_cluster(job, cluster) if cluster else _locally(job, folders)
    try:
        _write(output, result.outputs) if output else _print(result.outputs)
    except InputError:
        _print(result.outputs)  # so that they are not lost
        raise
    stats = result.stats
    cost = f"{stats.rounds} rounds, {in_bytes(stats.bytes_sent)}"
    say(f"Ran in {stats.seconds:.2f} s: {'on Host, in the clear' if hosting else cost}.")
