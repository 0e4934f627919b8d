"""Write the Python code for protos/ under ROOT (default: the repository)."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]


def generate(root: Path) -> None:
    protos = REPOSITORY / "protos"
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-m",
            "grpc_tools.protoc",
            "-I.",
            f"--python_out={out}",
            f"--pyi_out={out}",
        ]
        sources = sorted(str(path.relative_to(protos)) for path in protos.rglob("*.proto"))
        subprocess.run([*command, *sources], cwd=protos, check=True)
        shutil.copytree(Path(out, "moose_py"), root / "moose_py", dirs_exist_ok=True)
        shutil.copytree(Path(out, "moose_runtime"), root / "runtime/moose_runtime", dirs_exist_ok=True)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else REPOSITORY)
