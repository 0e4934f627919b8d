"""Have the installed release write a small sample of every stored format: `write_golden_files.py FOLDER`.

The folder is laid out as docs/runbook.md leaves it, without the keys. Run this once for each release, into
tests/golden/COMMIT, and never change what it wrote.
"""

import json
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import moose_py as pm
from moose_py.demo import MODEL, ROWS
from moose_py.ir import proto, text
from moose_runtime import jobs
from moose_runtime.protos import jobs_pb2
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.transport.tls.signing import sign

MOOSE = Path(sys.executable).with_name("moose")
PARTIES, CLIENTS = ("alice", "bob", "carole"), ("owner", "partner")
ADDRESSES = {name: f"127.0.0.1:{50001 + number}" for number, name in enumerate(PARTIES)}
WORKERS = "".join(f'{name} = "{address}"\n' for name, address in ADDRESSES.items())

POLICY = """version = 1

[identities.owner]
programs = "approved"
load = ["vault/*"]
save = ["vault/*"]
deploy = ["tumours", "line"]
models.line = {}

[identities.partner.models.tumours]
rows = 1000
labels_only = true
"""
SETTINGS = """version = 1
name = "{name}"
listen = "{address}"
direct = 0
certs = "certs/{name}"
storage = "storage"
policy = "policy.toml"

[limits]
runs = 4

[peers]
"""

SECRETS = {
    "salaries": (pm.fixed(14, 23), np.array([1200.5, -3.25, 7000])),
    "rates": (pm.fixed(24, 40), np.array([[0.125], [-65536.5]])),
    "counts": (pm.int8, np.int8([-128, 7])),
    "flags": (pm.bool_, np.array([True, False, True, True])),
}

owner = pm.host_placement("owner")
rep = pm.replicated_placement("rep", list(map(pm.host_placement, PARTIES)))


def loaded(name: str) -> pm.Tensor:
    dtype, value = SECRETS[name]
    return pm.load(f"vault/{name}", dtype=dtype, shape=value.shape, placement=rep)


@pm.computation
def deposit(
    salaries: pm.Argument(owner, SECRETS["salaries"][0]),
    rates: pm.Argument(owner, SECRETS["rates"][0]),
    counts: pm.Argument(owner, pm.int8),
    flags: pm.Argument(owner, pm.bool_),
) -> Any:
    values = zip(SECRETS, (salaries, rates, counts, flags), strict=True)
    return [pm.save(f"vault/{name}", value, placement=rep) for name, value in values]


@pm.computation
def withdraw() -> Any:
    return [pm.output(name, loaded(name), placement=owner) for name in SECRETS]


@pm.computation
def payroll() -> Any:
    with rep:
        total = pm.sum(pm.relu(loaded("salaries")))
    return pm.save("vault/payroll", total, placement=pm.host_placement("bob"))


def moose(*arguments: object) -> None:
    subprocess.run([MOOSE, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def write_settings(root: Path) -> None:
    for name in (*PARTIES, *CLIENTS):
        moose("certs", root / "authority", name, "--days", 3650)
        shutil.copytree(root / "authority" / name, root / name / "certs" / name)
    for name, address in ADDRESSES.items():
        (root / name / "storage").mkdir()
        (root / name / "policy.toml").write_text(POLICY)
        (root / name / "worker.toml").write_text(SETTINGS.format(name=name, address=address) + WORKERS)
    for name in CLIENTS:
        cluster = f'version = 1\ncerts = "certs/{name}"\nwait = 60\n\n[workers]\n{WORKERS}'
        (root / name / "cluster.toml").write_text(cluster)


def write_programs(root: Path) -> dict[str, pm.Program]:
    programs = {
        "deposit": pm.compile(deposit, {name: value for name, (_, value) in SECRETS.items()}),
        "withdraw": pm.compile(withdraw),
        "payroll": pm.compile(payroll, target=pm.Target("exact", "wan")),
    }
    for name, program in programs.items():
        program.save(root / "owner" / f"{name}.moose", source=name != "withdraw")
    (root / "owner/payroll.txt").write_text(text.to_text(programs["payroll"].logical))
    (root / "owner/payroll.pb").write_bytes(proto.to_bytes(programs["payroll"].logical, locations=False))
    return programs


def write_job(root: Path, program: pm.Program) -> None:
    """Write the messages that lie on the broker for a job that is queued."""
    credentials = Credentials.load(root / "authority", "owner")
    job = jobs_pb2.Job(format_version=jobs.FORMAT_VERSION, nonce=secrets.token_bytes(16), cluster="moose")
    job.digest, job.expires, job.signer = program.digest, time.time() + 86400, "owner"
    job.hosts.extend(PARTIES)
    graphs = [program.encoded_graphs[host] for host in PARTIES]
    submission = jobs_pb2.Submission(job=sign(job, credentials), manifest=program.manifest, graphs=graphs)
    (root / "owner/submission.pb").write_bytes(submission.SerializeToString())
    (root / "owner/progress.pb").write_bytes(jobs.Order.within(submission.job).progress("submitted", "", credentials))


@contextmanager
def running_workers(root: Path) -> Iterator[None]:
    workers = [subprocess.Popen([MOOSE, "worker", "--config", root / name / "worker.toml"]) for name in PARTIES]
    try:
        while not all(has_started(root, name) for name in PARTIES):
            time.sleep(0.2)
        yield
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait()


def has_started(root: Path, name: str) -> bool:
    return (root / name / "storage/.state" / name / "audit.log").exists()


def line(slope: float) -> pm.predictors.Predictor:
    return pm.predictors.LinearRegressor([[slope]], [1.0])


def use_cluster(root: Path, programs: dict[str, pm.Program]) -> None:
    with pm.connect(root / "owner/cluster.toml") as cluster:
        cluster.deploy(MODEL, "tumours", batch_sizes=[64], plan=root / "owner/tumours.plan")
        cluster.deploy(line(1), "line", batch_sizes=[1], plan=root / "owner/line.plan")
        for file in [*sorted(root.glob("owner/*.plan")), *sorted(root.glob("owner/*.moose"))]:
            for name in PARTIES:
                moose("approve", file, "--policy", root / name / "policy.toml", "--yes")
        cluster.deploy(MODEL, "tumours", batch_sizes=[64])
        for slope in (2, 3, 4):
            cluster.deploy(line(slope), "line", batch_sizes=[1])
        cluster.rollback("line")
        cluster.run(programs["deposit"], **{name: value for name, (_, value) in SECRETS.items()})
    with pm.connect(root / "partner/cluster.toml") as cluster:
        cluster.model("tumours", labels_only=True).predict(np.loadtxt(ROWS, delimiter=",", skiprows=1)[:64])


def main(root: Path) -> None:
    root.mkdir()
    write_settings(root)
    programs = write_programs(root)
    write_job(root, programs["payroll"])
    with running_workers(root):
        use_cluster(root, programs)
    for keys in [root / "authority", *root.glob("*/certs")]:
        shutil.rmtree(keys)
    facts = {
        "secrets": {name: value.tolist() for name, (_, value) in SECRETS.items()},
        "digests": {name: program.digest.hex() for name, program in programs.items()},
        "disclosures": {
            name: [[each.host, str(each.type)] for each in program.disclosures] for name, program in programs.items()
        },
    }
    (root / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
