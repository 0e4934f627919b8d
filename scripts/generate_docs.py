"""Rewrite the parts of docs/ that come from the code: each lies between two comments that name it."""

import re
import textwrap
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


def regenerated(text: str) -> str:
    parts = {"op table": op_table, "onnx ops": onnx_ops}
    pattern = r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda match: f"{match[1]}{parts[match[2]]()}\n{match[3]}", text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerated(page.read_text()))
