"""Running `moose`, and checking what it prints against onnxruntime."""

import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np

from moose_py.demo import MODEL, ROWS
from moose_py.protocols.replicated import shares
from tests.predictors.oracle import assert_agrees, plaintext

MOOSE = Path(sys.executable).with_name("moose")


def moose(*arguments, program=MOOSE, **options):
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


def cluster_file(folder, addresses, *settings):
    lines = ["version = 1", *settings, "[workers]", *(f'{name} = "{each}"' for name, each in addresses.items())]
    (folder / "cluster.toml").write_text("\n".join(lines))
    return folder / "cluster.toml"


def without_masks(monkeypatch):
    """Have the compiler of this process draw zeros for its masks, as a faulty release might."""
    monkeypatch.setattr(shares, "mask", lambda circuit, hosts, layout: circuit.zeros(layout))


def assert_demo_predictions(text):
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["label", "probabilities_0", "probabilities_1"]
    outputs = {"label": np.array([row[0] for row in rows], object), "probabilities": np.float32([r[1:] for r in rows])}
    assert_agrees(outputs, plaintext(MODEL, np.loadtxt(ROWS, np.float32, delimiter=",", skiprows=1)))
