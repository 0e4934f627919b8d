"""Time `moose predict` with the demo's network, deployed privately, on CSV files of more and more rows."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import moose_py as pm
from benchmarks.harness import megabytes, new_storage, print_headings, print_row, worker_memory
from moose_py.demo import MODEL, ROWS


def predict(folder: Path) -> tuple[float, float]:
    """Run the command, and return its seconds and its peak megabytes."""
    command = [Path(sys.executable).with_name("moose"), "predict", "demo", "rows.csv", "-o", "out.csv"]
    began, peak = perf_counter(), 0.0
    with subprocess.Popen(command, cwd=folder, env={**os.environ, "MOOSE_CLUSTER": "cluster.toml"}) as process:
        while process.returncode is None:
            try:
                peak = megabytes(process.pid)
                process.wait(0.2)
            except (subprocess.TimeoutExpired, IndexError):  # it is still at work, or has just ended
                process.poll()
    if process.returncode:
        sys.exit(process.returncode)
    return perf_counter() - began, peak


def main(folder: Path) -> None:
    header, *lines = ROWS.read_text().splitlines(keepends=True)
    with pm.LocalWorkers(storage=new_storage(folder)) as workers:
        addresses = "".join(f'{name} = "{address}"\n' for name, address in workers.addresses.items())
        (folder / "cluster.toml").write_text(f"version = 1\n[workers]\n{addresses}")
        with pm.connect(folder / "cluster.toml") as cluster:
            cluster.deploy(MODEL, "demo")
        print_headings("Rows", "Time", "Peak memory of the client", "Of alice, bob, carole")
        for count in (50_000, 500_000):
            with open(folder / "rows.csv", "w") as file:
                file.writelines([header, *(lines[row % len(lines)] for row in range(count))])
            seconds, peak = predict(folder)
            print_row(count, f"{seconds:.1f} s", f"{peak:.0f} MB", worker_memory(workers))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        main(Path(root))
