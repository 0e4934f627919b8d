"""The peak memory of processes, from Linux's /proc."""

import re
from pathlib import Path

import moose_py as pm


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1.024e-3


def peaks(workers: pm.LocalWorkers) -> str:
    return ", ".join(f"{peak_megabytes(pid):.0f}" for pid in workers.pids.values()) + " MB"
