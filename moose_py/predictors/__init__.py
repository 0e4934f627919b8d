"""Models that make predictions on secret rows: imported from ONNX, or written in the DSL."""

from types import ModuleType

from moose_py import compat
from moose_py.predictors.base import DEFAULT_FIXED_DTYPE, DEFAULT_FLOAT_DTYPE, Predictor
from moose_py.predictors.encrypted import AesWrapper
from moose_py.predictors.imported import (
    LinearClassifier,
    LinearRegressor,
    MLPClassifier,
    MLPRegressor,
    NeuralNetwork,
    OnnxPredictor,
    TreeEnsembleClassifier,
    TreeEnsembleRegressor,
    from_onnx,
)

__all__ = [
    "DEFAULT_FIXED_DTYPE",
    "DEFAULT_FLOAT_DTYPE",
    "AesWrapper",
    "LinearClassifier",
    "LinearRegressor",
    "MLPClassifier",
    "MLPRegressor",
    "NeuralNetwork",
    "OnnxPredictor",
    "Predictor",
    "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
    "from_onnx",
]


def __getattr__(name: str) -> ModuleType:
    if f"predictors.{name}" not in compat.MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return compat.module(f"predictors.{name}")
