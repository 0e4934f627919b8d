"""The memory of processes, by default at its peak, from Linux's /proc."""

import re
from pathlib import Path

import moose_py as pm


def megabytes(pid: int, field: str = "VmHWM") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1.024e-3


def peaks(workers: pm.LocalWorkers) -> str:
    return ", ".join(f"{megabytes(pid):.0f}" for pid in workers.pids.values()) + " MB"
