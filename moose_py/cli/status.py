"""`moose status` and `moose submit`."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moose_py.cli.workers import say
from moose_py.client.cluster import connect
from moose_py.client.jobs import Presence, Progress
from moose_py.client.remote import GrpcMooseRuntime
from moose_py.ir.text import printable
from moose_runtime.errors import InputError, MooseError


def _line(event: Presence | Progress) -> str:
    if isinstance(event, Presence):
        return printable(f"{event.host}, lane {event.lane}: {event.state}")
    return printable(f"job {event.job} at {event.host}: {event.state}{event.detail and '. '}{event.detail}")


def _ping(runtime: GrpcMooseRuntime, host: str) -> bool | str:
    try:
        runtime.ping(host)
    except MooseError as error:
        return error.message
    return True


def run(cluster: Path, job: str | None, watch: bool) -> bool:
    with connect(cluster) as runtime:
        if job:
            runtime.job(job).wait(on_progress=lambda event: print(_line(event), flush=True))
        elif watch:
            for event in runtime.board.watch():
                print(_line(event), flush=True)
        else:
            workers = [
                (runtime.on_lane(lane), host) for lane in range(len(runtime.lanes)) for host in runtime.identities
            ]
            with ThreadPoolExecutor(32) as pool:
                answers = list(pool.map(lambda worker: _ping(*worker), workers))
            for (lane, host), answer in zip(workers, answers, strict=True):
                name = f"{host}, lane {lane.lane}" if len(runtime.lanes) > 1 else host
                print(f"{name}: {f'ready at {lane.addresses[host]}' if answer is True else answer}")
            return all(answer is True for answer in answers)
    return True


def submit(source: str, cluster: Path, expires: float, timeout: float | None, wait: bool) -> None:
    from moose_py.cli.request import Request
    from moose_py.cli.sources import load
    from moose_py.compiler.program import Program
    from moose_py.dsl.computation import Computation

    with connect(cluster) as runtime:
        what = load(Request(source, (), (), None, False, None, None, None, None, ())).what
        if not isinstance(what, Computation | Program):
            raise InputError("A job is a computation or a program on stored values, not a model.")
        job = runtime.submit(what, expires=expires, timeout=timeout)
        print(job.id, flush=True)
        if wait:
            job.wait(on_progress=lambda event: say(_line(event)))
