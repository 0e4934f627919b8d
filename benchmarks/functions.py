"""Print the error, rounds and bytes of each nonlinear function, or of those that are named as arguments."""

import sys

import numpy as np

import moose_py as pm
from benchmarks.harness import between_workers, print_headings, print_row
from tests.ops.accuracy import DTYPES, FUNCTIONS, error
from tests.placements import on, rep

METHODS = ("polynomial", "table")
COUNT = 6400


def cost(name: str, dtype: pm.DType, method: str) -> str:
    """Return the rounds and the bytes for each element, less those of sharing the operands and revealing the result."""
    arguments = {f"x{i}": np.zeros(COUNT) for i in range(2 if name == "div" else 1)}
    job = on(rep, lambda *operands: getattr(pm, name)(*operands, method=method), [dtype] * len(arguments))
    program = pm.compile(job, arguments)
    return f"{program.rounds - 2}, {between_workers(program) / COUNT:.0f}"


def main() -> None:
    costed = [(dtype, method) for dtype in (DTYPES[0], DTYPES[3]) for method in METHODS]
    print_headings("Function", *(f"`{d}`" for d in DTYPES), *(f"{m}, {d.bits}-bit" for d, m in costed))
    for name in sys.argv[1:] or ("div", *FUNCTIONS):
        errors = [max(error(name, d, m, np.random.default_rng(0), [rep]) for m in METHODS) for d in DTYPES]
        cells = [*(f"{each:.1f}" for each in errors), *(cost(name, *each) for each in costed)]
        print_row(f"`{name}`", *cells)


if __name__ == "__main__":
    main()
