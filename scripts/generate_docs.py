"""Rewrite the parts of docs/ that come from the code: each lies between two comments that name it."""

import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from moose_py.frontends.onnx import SUPPORTED
from moose_py.ops.coverage import table

DOCS = Path(__file__).resolve().parents[1] / "docs"


def op_table() -> str:
    header, *rows = table()
    lines = [header, ["---"] * len(header), *([f"`{name}`", *cells] for name, *cells in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def onnx_ops() -> str:
    return textwrap.fill(", ".join(sorted(name for _, name in SUPPORTED)) + ".", 116)


def _listed(names: Iterable[str], slow: Collection[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`{'†' * (name in slow)}" for name in sorted(names)) + ".", 116)


def _support(what: str, reasons: Mapping[str, str | None], slow: Collection[str]) -> str:
    """`reasons` has None for what is supported."""
    supported = [name for name, reason in reasons.items() if reason is None]
    lines = [f"{len(supported)} of {len(reasons)} {what} are supported:", "", _listed(supported, slow), ""]
    lines += ["| Not supported | Why |", "|---|---|"]
    for reason in dict.fromkeys(filter(None, reasons.values())):
        lines.append(f"| {', '.join(f'`{name}`' for name in sorted(reasons) if reasons[name] == reason)} | {reason} |")
    return "\n".join(lines)


def stablehlo_ops() -> str:
    from tests.frontends.stablehlo import modules

    return _support("ops", modules.stablehlo_ops(), modules.SLOW_OPS)


def lax_primitives() -> str:
    from tests.frontends.stablehlo.primitives import ALL, SLOW_PRIMITIVES, UNSUPPORTED

    return _support("primitives", {name: UNSUPPORTED.get(name) for name in ALL}, SLOW_PRIMITIVES)


def jax_functions() -> str:
    from tests.frontends.stablehlo.functions import FUNCTIONS, SLOW_FUNCTIONS

    in_nn = {name for name in FUNCTIONS if name.startswith("nn.")}
    parts = [f"{len(FUNCTIONS)} functions are tested, {len(FUNCTIONS) - len(SLOW_FUNCTIONS)} of them by `make test`."]
    parts += ["`jax.numpy`:", _listed(FUNCTIONS.keys() - in_nn, SLOW_FUNCTIONS)]
    return "\n\n".join([*parts, "`jax.nn`:", _listed(in_nn, SLOW_FUNCTIONS).replace("`nn.", "`")])


def regenerated(text: str) -> str:
    parts = {"op table": op_table, "onnx ops": onnx_ops}
    parts |= {"stablehlo ops": stablehlo_ops, "lax primitives": lax_primitives, "jax functions": jax_functions}
    pattern = r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda match: f"{match[1]}{parts[match[2]]()}\n{match[3]}", text, flags=re.DOTALL)


if __name__ == "__main__":
    sys.path.append(str(DOCS.parent))  # the tables of JAX come from the cases that test them
    for page in DOCS.glob("*.md"):
        page.write_text(regenerated(page.read_text()))
