"""Calls MLIR's parser, whose recursion can end the process: so text is measured first, and bytecode tried in a child.

This needs only jaxlib, so that it starts quickly as that child's script.
"""

from __future__ import annotations

import os
import re
import resource
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

MOST_BRACKETS = 512
MOST_ALIASED = 1 << 22  # characters that the aliases within one alias stand for

TOO_MANY_BRACKETS = f"its regions, attributes, types or locations are nested too deeply. The limit is {MOST_BRACKETS}"
TOO_MUCH_ALIASED = f"an attribute, a type or a location repeats its parts too often. The limit is {MOST_ALIASED} bytes"

# Strings, comments and `->` are matched only to be skipped, since the brackets in them do not count.
_TOKENS = re.compile(
    rb"""
      "(?:[^"\\\n]++|\\.)*+"? | //[^\n]*+ | ->
    | (?P<alias>[#!][\w$.-]++) (?P<defined>\s*+=\s*+)?
    | (?P<opening>[(\[{<]) | (?P<closing>[)\]}>]) | (?P<line_end>\n) | (?P<affine>affine_(?:map|set)\b)
    """,
    re.VERBOSE,
)
_CLOSING = {b"(": b")", b"[": b"]", b"{": b"}", b"<": b">"}


class _Expansion(NamedTuple):
    """The depth and the size of an alias such as `#loc7` or `!pair`, with the aliases in it written out."""

    depth: int = 0
    size: int = 0


def nesting_problem(text: bytes) -> str | None:
    """Return why the text is too deeply nested to parse, or None if it is not."""
    awaited: list[bytes] = []  # the closing bracket for each one that is open
    aliases: dict[bytes, _Expansion] = {}
    defining, start, depth, size = None, 0, 0, 0  # of the alias whose definition is being read
    for token in _TOKENS.finditer(text):
        kind, inner = token.lastgroup, _Expansion()
        if kind in ("defined", "line_end") and not awaited:  # this ends a definition, and may start the next
            if defining is not None:
                aliases[defining] = _Expansion(depth, size + token.start() - start)
            defining, start, depth, size = token["alias"], token.end(), 0, 0
        elif kind == "opening":
            awaited.append(_CLOSING[token[0]])
        elif kind == "closing" and awaited and awaited[-1] == token[0]:
            awaited.pop()
        elif kind == "alias":
            inner = aliases.get(token["alias"], inner)
        elif kind == "affine":  # its expressions nest without brackets
            return "it has an affine map, so it is bufferized or lowered. Export it while it still works on tensors"
        depth, size = max(depth, len(awaited) + inner.depth), size + inner.size
        if depth > MOST_BRACKETS:
            return TOO_MANY_BRACKETS
        if defining is not None and size > MOST_ALIASED:
            return TOO_MUCH_ALIASED
    return None


BYTECODE = b"ML\xefR"

_SECONDS, _BYTES_PER_SECOND = 60, 100_000  # the child may take a minute, and a second more for each 100 kB
_COST_OF_A_WRITE = 64  # bytes of the output budget that each write costs, beside its own
_GAVE_UP = 3  # the child's exit status when it passes a limit


def new_context() -> Any:
    """Return an MLIR context. Each module has its own, since a context never frees the constants it has seen."""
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


def parse_module(data: bytes) -> Any:
    """Parse text, bytecode or a portable artifact in the current context."""
    if not data.startswith(BYTECODE):
        return ir.Module.parse(data.decode("utf-8-sig"))
    if b"StableHLO_v" in data[:24]:
        return stablehlo.deserialize_portable_artifact(ir.Context.current, data)
    return ir.Module.parse(data)


def printed_by_child(bytecode: bytes) -> tuple[bytes, bool]:
    """Return the text of the bytecode as far as another process gets with it, and whether that one gets to the end.

    Damaged or deeply nested bytecode can make MLIR's reader end the process, or use up its memory.
    """
    seconds = _SECONDS + len(bytecode) // _BYTES_PER_SECOND
    try:
        child = subprocess.run([sys.executable, "-P", __file__], input=bytecode, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        return error.stdout or b"", False
    # Status 1 is an ordinary exception. It is safe for the parent to parse such bytecode, and report MLIR's messages.
    return child.stdout, child.returncode in (0, 1)


class _BoundedOutput:
    """A file that ends the child once it has printed too much. Bytecode can repeat a part a billion times."""

    def __init__(self, budget: int) -> None:
        self.budget = budget

    def write(self, piece: bytes) -> None:
        sys.stdout.buffer.write(piece)
        self.budget -= len(piece) + _COST_OF_A_WRITE
        if self.budget < 0:
            sys.stdout.buffer.flush()
            os._exit(_GAVE_UP)  # an exception cannot pass through MLIR's printer


def _print_as_text(bytecode: bytes) -> None:
    """Print bytecode as text, within limits on memory and output. This is the child's whole work."""
    with new_context() as context:
        context.attach_diagnostic_handler(lambda diagnostic: True)  # this silences MLIR's messages
        with suppress(ValueError):  # the process has a lower limit already
            resource.setrlimit(resource.RLIMIT_DATA, ((4 << 30) + 32 * len(bytecode),) * 2)
        try:
            parse_module(bytecode).operation.print(
                file=_BoundedOutput((1 << 27) + 4000 * len(bytecode)),
                binary=True,
                enable_debug_info=True,
                assume_verified=True,
                large_elements_limit=0,
                large_resource_limit=0,
            )
        except MemoryError:
            os._exit(_GAVE_UP)


if __name__ == "__main__":
    _print_as_text(sys.stdin.buffer.read())
