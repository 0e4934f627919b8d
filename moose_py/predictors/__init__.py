"""Models that make predictions on secret rows: imported from ONNX, or written in the DSL."""

from types import ModuleType

from moose_py import compat
from moose_py.deployment.cluster import Cluster, connect
from moose_py.deployment.deployed import DeployedModel
from moose_py.deployment.partitions import predict_dask
from moose_py.frontends.public import PublicValue
from moose_py.predictors.arrays import Tree
from moose_py.predictors.base import DEFAULT_FIXED_DTYPE, DEFAULT_FLOAT_DTYPE, Predictor
from moose_py.predictors.encrypted import AesWrapper
from moose_py.predictors.imported import OnnxPredictor
from moose_py.predictors.kinds import (
    LinearClassifier,
    LinearRegressor,
    MLPClassifier,
    MLPRegressor,
    NeuralNetwork,
    TreeEnsembleClassifier,
    TreeEnsembleRegressor,
    from_onnx,
)
from moose_py.predictors.notices import InputWarning, UnknownCategoryWarning

__all__ = [
    "DEFAULT_FIXED_DTYPE",
    "DEFAULT_FLOAT_DTYPE",
    "AesWrapper",
    "Cluster",
    "DeployedModel",
    "InputWarning",
    "LinearClassifier",
    "LinearRegressor",
    "MLPClassifier",
    "MLPRegressor",
    "NeuralNetwork",
    "OnnxPredictor",
    "Predictor",
    "PublicValue",
    "Tree",
    "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
    "UnknownCategoryWarning",
    "connect",
    "from_onnx",
    "predict_dask",
]


def __getattr__(name: str) -> ModuleType:
    if f"predictors.{name}" not in compat.MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return compat.module(f"predictors.{name}")
