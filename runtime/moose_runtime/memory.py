"""This module finds how much memory the process can have."""

from __future__ import annotations

import os
import resource
from contextlib import suppress
from pathlib import Path


def memory_bytes() -> int:
    """Return the least of the machine's memory, its container's, and the cap that `ulimit -v` sets."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        sizes.append(cap)
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
