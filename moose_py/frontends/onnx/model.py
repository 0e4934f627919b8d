"""A model as its file gives it: ports, steps and weights."""

from __future__ import annotations

import json
import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from moose_py.errors import ModelError
from moose_py.frontends.onnx.qlinear import expand_qlinear
from moose_py.frontends.onnx.reading import Port, Source, Step, domain_of, fold_batch_norms, read, scale_before_squaring
from moose_py.frontends.xgboost import COLUMNS


class Model:
    def __init__(self, source: Source) -> None:
        self.name = Path(source).name if isinstance(source, str | os.PathLike) else "model"
        try:
            model = read(source)
            self.weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
            self.inputs = [Port.of(each) for each in model.graph.input if each.name not in self.weights]
            self.outputs = [Port.of(each) for each in model.graph.output]
            steps = list(expand_qlinear(Step.of(number, node) for number, node in enumerate(model.graph.node)))
            steps = list(scale_before_squaring(steps, self.weights))
            self.steps = fold_batch_norms(steps, self.weights, (port.name for port in self.outputs))
            names = [json.loads(each.value) for each in model.metadata_props if each.key == COLUMNS]
            self.columns = [str(name) for name in names[0]] if names else None
        except OSError as error:
            raise ModelError(f"{source!s}: {error.strerror}.") from None
        except (DecodeError, onnx.checker.ValidationError, ValueError, TypeError, KeyError, IndexError) as error:
            reason = "it does not parse" if isinstance(error, DecodeError) else str(error).strip().split("\n")[0]
            raise ModelError(f"{self.name} is not a valid ONNX model: {reason.rstrip('.')}.") from None
        self.opsets = {"": 13} | {domain_of(each.domain): each.version for each in model.opset_import}
        self.producer = model.producer_name
