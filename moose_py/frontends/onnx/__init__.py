"""The front end for ONNX models. Importing this package fills the table of handlers."""

from moose_py.frontends.onnx import casts, classical, elementwise, layers, quantized, shapes, svm, trees, windows  # noqa: F401
from moose_py.frontends.onnx.model import Model
from moose_py.frontends.onnx.qlinear import QLINEAR
from moose_py.frontends.onnx.reading import Port, Source
from moose_py.frontends.onnx.table import HANDLERS, Labels

SUPPORTED = [*HANDLERS, *QLINEAR]  # by domain and name

__all__ = ["HANDLERS", "SUPPORTED", "Labels", "Model", "Port", "Source"]
