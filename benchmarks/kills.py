"""Send SIGKILL at 200 random moments of saves, deploys, repairs, refreshes and upgrades. Exit 1 if anything is lost.

A kill's moment is uniform over the time that its operation took when it was left alone. Its victim is any of the three
workers, or the process that drives the operation.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import psutil

import moose_py as pm
from benchmarks.harness import PARTIES, client, print_headings, print_row, shared
from moose_py.cli import upgrade
from moose_py.predictors import Cluster, LinearRegressor
from moose_runtime import kernels

KILLS, SIZE = 200, 200_000
ADDRESSES = {name: f"127.0.0.1:{29_001 + number}" for number, name in enumerate(PARTIES)}
OLD_RELEASE = Path(__file__).parents[1] / "tests/golden/252116a"


@pm.computation
def save_pair(x: pm.Argument(client, pm.int64)):
    with shared:
        return pm.save("first", x), pm.save("second", -x)


@pm.computation
def load_pair():
    return [pm.identity(pm.load(key, placement=shared), placement=client) for key in ("first", "second")]


def upgrade_party(folder: Path) -> None:
    """Run `moose upgrade` on one party's folder, silently."""
    with open(os.devnull, "w") as silence, redirect_stdout(silence):
        files = [OLD_RELEASE / "owner" / name for name in ("withdraw.moose", "payroll.moose")]
        upgrade.run(folder / "worker.toml", None, None, files, yes=True)
    # It reports that a model still needs a new plan, which only the owner can write. So look at what it has done.
    assert json.loads((folder / "policy.approved.json").read_text())["version"] == 2


def drive(operation: str, number: int, root: Path, began, ended) -> None:
    """Run one operation in a process of its own, and set `ended` to 1 if it reports success."""
    kernels.load()
    with Cluster(ADDRESSES, wait=0) as cluster, suppress(pm.UnreachableError):
        program = cluster.compile(save_pair, x := np.full(SIZE, number))
        actions: dict[str, Callable[[], object]] = {
            "save": lambda: cluster.run(program, x=x),
            "deploy": lambda: cluster.deploy(LinearRegressor([number]), "line", batch_sizes=[1]),
            "repair": lambda: cluster.repair(PARTIES[number % 3]),
            "refresh": cluster.refresh,
            "upgrade": lambda: upgrade_party(root / "upgraded"),
        }
        began.set()
        actions[operation]()
        ended.value = 1


class KillableCluster:
    """Three workers with storage, each of which is started again after it is killed."""

    def __init__(self, root: Path, stack: ExitStack) -> None:
        self.root, self.workers = root, dict[str, pm.LocalWorkers]()
        stack.callback(lambda: [each.close() for each in self.workers.values()])
        for name in PARTIES:
            (root / name).mkdir()
            self.start(name)
        self.cluster = stack.enter_context(Cluster(ADDRESSES, wait=30))
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["__main__", "moose_runtime.kernels.matmul"])

    def start(self, name: str) -> None:
        settings = {name: {"listen": ADDRESSES[name]}}
        self.workers[name] = pm.LocalWorkers([name], storage={name: self.root / name}, settings=settings)
        self.workers[name].addresses  # noqa: B018 (which waits)

    def prepare(self, operation: str, number: int) -> None:
        """Give a repair something to repair, or an upgrade the files of an old release."""
        if operation == "repair":
            folder = self.root / PARTIES[number % 3]
            shutil.rmtree(folder / ".models")
            for path in folder.glob("*.share"):
                path.unlink()
        elif operation == "upgrade":
            shutil.rmtree(self.root / "upgraded", ignore_errors=True)
            shutil.copytree(OLD_RELEASE / "bob", self.root / "upgraded", ignore=shutil.ignore_patterns("tumours"))

    def run(self, operation: str, number: int, victim: str | None = None, delay: float = 0) -> tuple[bool, float]:
        """Return whether the operation reported success, and how long it took."""
        self.prepare(operation, number)
        began, ended = self.context.Event(), self.context.Value("b", 0, lock=False)
        (driver := self.context.Process(target=drive, args=(operation, number, self.root, began, ended))).start()
        began.wait()
        start = time.perf_counter()
        if victim:
            time.sleep(delay)
            with suppress(psutil.NoSuchProcess):
                psutil.Process(self.workers[victim].pids[victim] if victim in PARTIES else driver.pid).kill()
        while driver.is_alive() and not ended.value:
            time.sleep(0.0005)
        seconds = time.perf_counter() - start
        driver.join()
        assert driver.exitcode in (0, -signal.SIGKILL)
        if victim in PARTIES:
            self.workers[victim].close()
            self.start(victim)
        return bool(ended.value), seconds

    def values(self) -> dict[str, int]:
        """Return the numbers of the save and of the deploy that are in effect."""
        first, second = self.cluster.run(load_pair).outputs.values()
        [saved] = {*first.tolist(), *(-second).tolist()}
        return {"save": saved, "deploy": round(self.cluster.model("line").predict([[1]])["variable"].item())}

    def upgraded(self) -> dict[Path, bytes]:
        """Return the contents of each file of the upgraded party."""
        return {path: path.read_bytes() for path in (self.root / "upgraded").rglob("*") if path.is_file()}

    def tidy(self) -> int:
        """Remove all versions but the live one, and count the drafts and half-written files that are left."""
        for listing in self.cluster.models():
            if listing.state != "live":
                self.cluster.remove("line", listing.version)
        return sum(len(list(self.root.rglob(pattern))) for pattern in ("*.next", ".*.partial", "commit-*"))


def main(root: Path, stack: ExitStack) -> bool:
    site, rng, counts = KillableCluster(root, stack), np.random.default_rng(0), Counter[tuple[str, str]]()
    operations = ["save", "deploy", "repair", "refresh", "upgrade"]
    seconds = {each: min(site.run(each, number)[1] for number in (1, 2, 3)) for each in operations}
    before, upgraded = site.values(), site.upgraded()
    for number in range(4, 4 + KILLS):
        operation = operations[number % len(operations)]
        victim = "driver" if operation == "upgrade" else str(rng.choice([*PARTIES, "driver"]))
        has_succeeded, _ = site.run(operation, number, victim, rng.uniform(0, seconds[operation]))
        if operation == "repair":
            site.cluster.repair(PARTIES[number % 3])
        elif operation == "upgrade":
            upgrade_party(root / "upgraded")
        now, changed = site.values(), before | ({operation: number} if operation in before else {})
        is_right = now in ([changed] if has_succeeded else [before, changed]) and site.upgraded() == upgraded
        counts[operation, "Kills"] += 1
        if not has_succeeded:
            counts[operation, "Interrupted"] += 1
            if now != before:
                counts[operation, "Of those, took effect"] += 1
        if not is_right or site.cluster.storage_faults():
            counts[operation, "Wrong or lost"] += 1
        counts[operation, "Files left over"] += site.tidy()
        before = now
    columns = "Kills", "Interrupted", "Of those, took effect", "Wrong or lost", "Files left over"
    print_headings("Operation", "Takes", *columns)
    for each in operations:
        print_row(each, f"{1000 * seconds[each]:.0f} ms", *(counts[each, column] for column in columns))
    return not any(counts[each, column] for each in operations for column in columns[-2:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        sys.exit(0 if main(Path(folder), cleanup) else 1)
