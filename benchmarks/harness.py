"""The benchmarks share these placements, and these helpers that set up workers, measure them and print tables."""

import inspect
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import moose_py as pm
from moose_runtime.transport.tls.issuing import issue

PARTIES = ("alice", "bob", "carole")
WARM_UPS = 2  # the first run uploads a program, and the second fuses it
ANY_PROGRAM = 'version = 1\n[identities.client]\nprograms = "any"'

client = pm.host_placement("client")
shared = pm.replicated_placement("shared", [pm.host_placement(name) for name in PARTIES])


def on_shares(function: Callable[..., pm.Tensor], dtype: pm.DType, owners: list[Any]) -> pm.Computation:
    """Return the computation that applies `function` to a secret from each owner, and gives the client the result."""

    def job(**operands: pm.Tensor) -> pm.Tensor:
        with shared:
            return pm.identity(function(*operands.values()), placement=client)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    job.__signature__ = inspect.Signature(
        [inspect.Parameter(f"x{n}", kind, annotation=pm.Argument(owner, dtype)) for n, owner in enumerate(owners)]
    )
    return pm.computation(job)


def new_storage(root: Path | str) -> dict[str, str]:
    """Make an empty folder under `root` for each party."""
    return {name: tempfile.mkdtemp(dir=root) for name in PARTIES}


def issue_with_policy(certs: Path, policy: str = ANY_PROGRAM) -> Path:
    """Write certificates for the parties and the client into a folder, and a policy. Return the policy's path."""
    issue(certs, [*PARTIES, "client"])
    (certs / "policy.toml").write_text(policy)
    return certs / "policy.toml"


def timed(action: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Return the seconds that a call takes, and its result."""
    began = perf_counter()
    result = action(*arguments, **options)
    return perf_counter() - began, result


def median_seconds(runtime, job, *arguments, runs: int, **named) -> float:
    """Return the median time of the runs after the warm-ups."""
    times = [timed(runtime.run, job, *arguments, **named)[0] for _ in range(WARM_UPS + runs)]
    return median(times[WARM_UPS:])


def between_workers(program: pm.Program) -> int:
    """Return the bytes that a run sends, apart from the client's."""
    return sum(size for link, size in program.bytes_by_link.items() if "client" not in link)


def megabytes(pid: int, field: str = "VmHWM") -> float:
    """Return the memory of a process from Linux's /proc, by default at its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1.024e-3


def worker_memory(workers: pm.LocalWorkers, field: str = "VmHWM") -> str:
    """Return the memory of each worker as one cell of a table."""
    return ", ".join(f"{megabytes(pid, field):.0f}" for pid in workers.pids.values()) + " MB"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_headings(*headings: object) -> None:
    """Begin a Markdown table, whose columns after the first hold numbers."""
    print_row(*headings)
    print("|---|" + "--:|" * (len(headings) - 1))
