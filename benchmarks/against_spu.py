"""Time moose-py on three worker processes, and SecretFlow SPU on the same workloads in the same run.

Both times are end to end: the client shares the inputs, the parties compute, and the client gets the result.
Each is the median after warming up. Compiling is timed apart. Our workers have mutual TLS, a policy and no other
setting, except in the columns that say otherwise. SPU's parties speak plain text.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import psutil

import moose_py as pm
from benchmarks import harness
from benchmarks.harness import PARTIES, WARM_UPS, median_seconds, megabytes, timed
from benchmarks.sum_of_parts import LinkSpeed, sum_of_parts
from benchmarks.workloads import NAMES, RINGS, workload

SHORT = ("matmul1", "matmul100")  # which take milliseconds in both systems, and get twenty times the runs
HEADINGS = (
    *("Time, ms", "Speed-up", "Sum of parts", "Plain text", "gRPC alone", "First run"),
    *("Rounds", "MB between workers", "Peak MB", "Error", "Compile, s"),
)


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


class MooseWorkers:
    """The workers that moose-py is timed on. Those in plain text and on gRPC alone serve all the workloads."""

    def __init__(self, stack: ExitStack) -> None:
        self._certs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._policy = harness.issue_with_policy(self._certs)
        self._variants = {"plain": self._start(stack, tls=False)[0], "grpc": self._start(stack, "--no-direct")[0]}
        self.link = LinkSpeed.measure(self._variants["plain"])

    def _start(self, stack: ExitStack, *flags: str, tls: bool = True) -> tuple[pm.GrpcMooseRuntime, list[int]]:
        """Start three workers as a user would, and return a runtime for them and their process ids."""
        addresses = {name: _free_address() for name in PARTIES}
        peers = {f"MOOSE_WORKER_PEERS_{name.upper()}": address for name, address in addresses.items()}
        if tls:
            flags += f"--certs={self._certs}", f"--policy={self._policy}"
        workers = []
        for name, address in addresses.items():
            command = [sys.executable, "-m", "moose_runtime", f"--name={name}", f"--listen={address}", *flags]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            workers.append(stack.enter_context(subprocess.Popen(command, env=os.environ | peers, **pipes)))
            stack.callback(workers[-1].terminate)
        for worker in workers:
            if not worker.stdout.readline():
                raise subprocess.CalledProcessError(worker.wait(), worker.args)
        runtime = stack.enter_context(pm.GrpcMooseRuntime(addresses, certs=self._certs if tls else None))
        return runtime, [worker.pid for worker in workers]

    def measure(self, name: str, ring: str, runs: int) -> dict[str, float]:
        """Return one workload's figures. It gets new workers, as in SPU, so that their peak memory is its own."""
        task = workload(name)
        job, expected = task.computation(RINGS[ring]), task.expected()
        with ExitStack() as stack:
            runtime, pids = self._start(stack)
            compiling, program = timed(runtime.compile, job, *task.secret)
            found, times, errors = {"compile": compiling}, [], []
            for _ in range(WARM_UPS + runs):
                taken, result = timed(runtime.run, job, *task.secret)
                times.append(taken)
                errors.append((np.abs(result.outputs["output_0"] - expected) / np.maximum(1, np.abs(expected))).max())
            found |= {"first": times[0], "seconds": median(times[WARM_UPS:]), "error": max(errors)}
            found["memory"] = max(map(megabytes, pids))
        for variant, runtime in self._variants.items():
            found[variant] = median_seconds(runtime, job, *task.secret, runs=runs)
        found["sum"] = sum_of_parts(job, task.secret, program, self.link)
        return found | {"rounds": program.rounds, "bytes": harness.between_workers(program)}


def measure_spu(python: str, name: str, ring: str, runs: int) -> dict[str, float]:
    """Return one workload's figures from spu_peer.py, which `python` runs, and watch its parties' memory."""
    best = ["--set=fxp_exp_mode=EXP_PADE"] if name == "exp" else []  # its default is 17% off
    command, memory = [python, "-m", "benchmarks.spu_peer", name, f"--field={ring}", f"--runs={runs}", *best], 0.0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, env={**os.environ, "OMP_THREAD_LIMIT": "1"}, stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # a process has just ended
                memory = max([memory, *(megabytes(child.pid) for child in process.children())])
                process.wait(0.25)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        found = json.loads(output.readlines()[-1])
    names = {"seconds": "e2e_seconds", "compile": "compile_seconds", "bytes": "bytes_sent", "error": "max_scaled_error"}
    figures = {ours: found[theirs] for ours, theirs in names.items()}
    return figures | {"rounds": max(found["send_actions"]), "memory": memory}


def _cells(ours: dict[str, float], theirs: dict[str, float] | None) -> list[str]:
    """Return one row of the table, in the order of `HEADINGS`."""

    def both(key: str, text) -> str:
        return " / ".join(text(each[key]) for each in (ours, theirs) if each)

    def ms(value: float) -> str:
        return f"{value * 1e3:.{1 if value < 0.1 else 0}f}"

    return [
        both("seconds", ms),
        f"{theirs['seconds'] / ours['seconds']:.1f}x" if theirs else "",
        *(ms(ours[key]) for key in ("sum", "plain", "grpc", "first")),
        both("rounds", str),
        both("bytes", lambda size: f"{size / 1e6:.3g}" if size >= 1e3 else f"{size / 1e6:.5f}"),
        both("memory", "{:.0f}".format),
        both("error", "{:.0e}".format),
        both("compile", "{:.2f}".format),
    ]


def _summary(rows: list[tuple[dict[str, float], dict[str, float]]]) -> str:
    """Return the geometric means over all workloads, as lines of text."""
    lines = []
    for key, label in (("seconds", "With TLS"), ("plain", "In plain text"), ("grpc", "On gRPC alone, with TLS")):
        ratios = [theirs["seconds"] / ours[key] for ours, theirs in rows]
        lines.append(f"{label}: a geometric mean of {geometric_mean(ratios):.1f}x, and at least {min(ratios):.2f}x.")
    size = geometric_mean(ours["bytes"] / theirs["bytes"] for ours, theirs in rows)
    return "\n".join([*lines, f"Bytes between workers: a geometric mean of {size:.2f}x."])


def plot(speed_ups: dict[str, dict[str, float]], path: Path) -> None:
    """Draw each workload's speed-up in each ring."""
    from matplotlib.figure import Figure

    axes = Figure((7, 6), layout="constrained").subplots()
    for (ring, ratios), marker in zip(speed_ups.items(), "os", strict=False):
        axes.plot(ratios.values(), ratios.keys(), marker, label=f"{RINGS[ring].bits}-bit ring")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="SPU's time over moose-py's, end to end")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    axes.figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="WORKLOAD")
    parser.add_argument("--peer-python", help="a Python that has spu==0.9.5; without it, only moose-py is timed")
    parser.add_argument("--ring", choices=RINGS, action="append")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="a picture to write")
    options, speed_ups = parser.parse_args(), {}

    with ExitStack() as stack:
        system = MooseWorkers(stack)
        print(f"A round takes {system.link[0] * 1e6:.0f} us, and the link carries {system.link[1] / 1e9:.2f} GB/s.")
        for ring in options.ring or RINGS:
            print()
            harness.print_headings(f"{RINGS[ring]} / {ring}", *HEADINGS)
            rows = {}
            for name in options.names:
                runs = options.runs * (20 if name in SHORT else 1)
                ours = system.measure(name, ring, runs)
                theirs = options.peer_python and measure_spu(options.peer_python, name, ring, runs)
                harness.print_row(f"`{name}`", *_cells(ours, theirs))
                if theirs:
                    rows[name] = ours, theirs
            if rows:
                speed_ups[ring] = {name: theirs["seconds"] / ours["seconds"] for name, (ours, theirs) in rows.items()}
                print(f"\n{_summary(list(rows.values()))}", flush=True)
    if options.plot and options.peer_python:
        plot(speed_ups, options.plot)


if __name__ == "__main__":
    main()
