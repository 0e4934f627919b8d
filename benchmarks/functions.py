"""The error, rounds and bytes of each nonlinear function. Run it as `python -m benchmarks.functions`."""

import numpy as np

import moose_py as pm
from tests.ops.accuracy import DTYPES, FUNCTIONS, error
from tests.placements import on, rep

METHODS = ("polynomial", "table")
COUNT = 6400


def cost(name: str, dtype: pm.DType, method: str) -> str:
    """Less what it takes to share the operands and reveal a result."""
    arguments = {f"x{i}": np.zeros(COUNT) for i in range(2 if name == "div" else 1)}
    job = on(rep, lambda *operands: getattr(pm, name)(*operands, method=method), [dtype] * len(arguments))
    program = pm.compile(job, arguments)
    between = sum(size for link, size in program.bytes_by_link.items() if "client" not in link)
    return f"{program.rounds - 2}, {between / COUNT:.0f}"


def main() -> None:
    costed = [(dtype, method) for dtype in (DTYPES[0], DTYPES[3]) for method in METHODS]
    print("| Function |", " | ".join([*(f"`{d}`" for d in DTYPES), *(f"{m}, {d.bits}-bit" for d, m in costed)]), "|")
    print("|---|" + "--:|" * (len(DTYPES) + len(costed)))
    for name in ("div", *FUNCTIONS):
        errors = [max(error(name, d, m, np.random.default_rng(0), [rep]) for m in METHODS) for d in DTYPES]
        cells = [*(f"{each:.1f}" for each in errors), *(cost(name, *each) for each in costed)]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
