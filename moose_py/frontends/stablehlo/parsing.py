"""The calls of MLIR's parser. This needs only jaxlib, so that it starts quickly as a script."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

BYTECODE = b"ML\xefR"


def new_context() -> Any:
    """Each module has its own, since a context never frees the constants that it has seen."""
    context, registry = ir.Context(), ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    context.enable_multithreading(False)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    mhlo.register_mhlo_dialect(context)
    # Reading an artifact is the one way in which jaxlib loads the dialect of quantized types.
    empty = stablehlo.serialize_portable_artifact(ir.Module.parse("module {}", context), "1.0.0")
    stablehlo.deserialize_portable_artifact(context, empty)
    context.allow_unregistered_dialects = True  # so that their ops are listed with the other problems
    return context


def parsed(data: bytes) -> Any:
    """In the current context."""
    if not data.startswith(BYTECODE):
        return ir.Module.parse(data.decode("utf-8-sig"))
    if b"StableHLO_v" in data[:24]:
        return stablehlo.deserialize_portable_artifact(ir.Context.current, data)
    return ir.Module.parse(data)


def crashes(data: bytes) -> bool:
    """Damaged bytecode can make MLIR's reader end the process, so another process tries it first."""
    return subprocess.run([sys.executable, "-P", __file__], input=data, capture_output=True).returncode < 0


if __name__ == "__main__":
    with new_context() as current:
        current.attach_diagnostic_handler(lambda diagnostic: True)
        parsed(sys.stdin.buffer.read())
