"""PyMoose's module paths still import. Each is a stand-in that fetches its names from where they live, on first use."""

from __future__ import annotations

import logging
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_TYPES = "AesKeyType AesTensorType BytesType FloatType IntType ShapeType StringType TensorType UnitType ValueType"

# A path under moose_py: the module that has its names, and the names.
MODULES = {
    "runtime": ("moose_py.api", "GrpcMooseRuntime LocalMooseRuntime"),
    "logger": (__name__, "get_logger"),
    "computation": (__name__, ""),
    "computation.types": ("moose_py.api", _TYPES),
    "predictors.predictor": ("moose_py.predictors", "AesWrapper Predictor"),
    "predictors.predictor_utils": ("moose_py.predictors", "DEFAULT_FIXED_DTYPE DEFAULT_FLOAT_DTYPE"),
    "predictors.linear_predictor": ("moose_py.predictors", "LinearClassifier LinearRegressor"),
    "predictors.multilayer_perceptron_predictor": ("moose_py.predictors", "MLPClassifier MLPRegressor"),
    "predictors.neural_network_predictor": ("moose_py.predictors", "NeuralNetwork"),
    "predictors.tree_ensemble": ("moose_py.predictors", "TreeEnsembleClassifier TreeEnsembleRegressor"),
    "predictors.onnx_convert": ("moose_py.predictors", "from_onnx"),
}


def get_logger() -> logging.Logger:
    """Return the logger that PyMoose's programs configure."""
    return logging.getLogger("moose")


def module(path: str) -> ModuleType:
    """Return the stand-in for a path under `moose_py`."""
    return sys.modules[f"moose_py.{path}"]


def _stand_in(path: str, source: str, names: list[str]) -> ModuleType:
    """Make the module for one of PyMoose's paths, which takes `names` from the module `source` when asked for them."""

    def fetch(name: str) -> Any:
        if name in names:
            return getattr(import_module(source), name)
        if f"{path}.{name}" in MODULES:
            return module(f"{path}.{name}")
        raise AttributeError(f"module 'moose_py.{path}' has no attribute {name!r}")

    stand_in = ModuleType(f"moose_py.{path}")
    vars(stand_in).update(__getattr__=fetch, __all__=names, __path__=[])
    return stand_in


for _path, (_source, _names) in MODULES.items():
    sys.modules[f"moose_py.{_path}"] = _stand_in(_path, _source, _names.split())
