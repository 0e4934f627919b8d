"""From text, bytecode or a portable artifact to a program, or to one error with all that stands in the way."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from jaxlib.mlir import ir

from moose_py.dsl.tracer import line_at
from moose_py.errors import ModelError
from moose_py.frontends.stablehlo import parsing, support
from moose_py.frontends.stablehlo.attributes import BUFFERIZED, UnreadableError, attribute_value, value_type
from moose_py.frontends.stablehlo.interpreter import HANDLERS
from moose_py.frontends.stablehlo.syntax import Operation, Problem, Program, Region, TensorType, ValueType, refusal
from moose_py.ir.graph import Location

_UNKNOWN = TensorType((), np.dtype("float32"))  # stands for a type that has been reported
_LONGEST_MESSAGE = 400


def _named_bytes(source: Any) -> tuple[str, bytes]:
    if isinstance(source, str) and ("{" in source or "\n" in source or not source):
        return "module", source.encode(errors="replace")
    if isinstance(source, bytes | bytearray | memoryview):
        return "module", bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"A module is MLIR text, bytes or a path, not {type(source).__name__}.")
    try:
        return Path(source).name, Path(source).read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(f"{str(source)[:200]}: {getattr(error, 'strerror', error)}.") from None


def _quoted(location: Any) -> str:
    """A location's file or name, from its printed form: jaxlib's accessors end the process on what is not UTF-8."""
    escaped = str(location).split('"')[1].replace("%", "%25").replace("\\\\", "%5C")
    return unquote(escaped.replace("\\", "%"))


def _position(location: Any) -> tuple[str, int] | None:
    """The innermost file and line."""
    if isinstance(location, ir.FileLineColLoc):
        return _quoted(location), location.start_line
    if isinstance(location, ir.NameLoc):
        return _position(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return _position(location.callee) or _position(location.caller)
    return next(filter(None, map(_position, location.locations)), None) if isinstance(location, ir.FusedLoc) else None


def _label(location: Any) -> str:
    """Exporters name an op after the layer that it comes from."""
    parts = location.locations if isinstance(location, ir.FusedLoc) else [location]
    return next((_quoted(each) for each in parts if isinstance(each, ir.NameLoc)), "")


class _Reader:
    def __init__(self, name: str, quotes_source: bool) -> None:
        self.name, self.quotes_source = name, quotes_source
        self.problems: list[Problem] = []
        self._numbers: dict[Any, int] = {}
        self._types: dict[Any, ValueType] = {}

    def locate(self, location: Any, what: str) -> Location:
        file, line = _position(location) or ("-", 0)
        if self.quotes_source and (quoted := line_at(file, line)).text:
            return quoted
        label = _label(location)
        return Location(self.name if file == "-" else file, line, f"{what} {label[:120]!r}" if label else what)

    def parse(self, data: bytes) -> None:
        def note(diagnostic: Any) -> bool:
            with suppress(RuntimeError):  # it quotes bytes that are not UTF-8
                message = BUFFERIZED if "lmhlo" in diagnostic.message else f"malformed: {diagnostic.message}"
                location = self.locate(ir.Location.from_attr(diagnostic.location.attr), "")  # with its own class
                self.problems.append(Problem(location, message[:_LONGEST_MESSAGE]))
            return True

        handler = ir.Context.current.attach_diagnostic_handler(note)
        try:
            self.module = parsing.parsed(data)
            return
        except UnicodeError:
            self.problems.append(Problem(Location(self.name), "malformed: it is neither UTF-8 text nor sound bytecode"))
        except ir.MLIRError as error:
            for diagnostic in error.error_diagnostics:
                note(diagnostic)
        except (ValueError, RuntimeError):  # of an artifact, whose diagnostics the handler has noted
            pass
        finally:
            handler.detach()
        raise refusal(self.name, self.problems or [Problem(Location(self.name), "malformed: it does not parse")])

    @cached_property
    def _resources(self) -> dict[str, str]:
        """MLIR's bindings give a blob only as part of the printed module."""
        section = str(self.module).rpartition("dialect_resources")[2]
        return dict(re.findall(r'^\s*(.+?): "0x(\w*)"', section, re.MULTILINE))

    def _number(self, values: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(value, len(self._numbers)) for value in values)

    def _typed(self, values: Any, location: Location | None) -> tuple[ValueType, ...]:
        """An operand's type is reported where it was made, so it needs no `location`."""
        types = []
        for source in (value.type for value in values):
            try:
                types.append(self._types.get(source) or self._types.setdefault(source, value_type(source)))
            except UnreadableError as error:
                self.problems += [Problem(location, str(error))] if location else []
                types.append(_UNKNOWN)
        return tuple(types)

    def region(self, source: Any, location: Location) -> Region:
        if len(source.blocks) != 1 or not len(source.blocks[0].operations):
            self.problems.append(Problem(location, "a body must be one block"))
            return Region((), (), (), ())
        block = source.blocks[0]
        types, sources = self._typed(block.arguments, location), [each.operation for each in block.operations]
        results = self._number(sources.pop().operands) if sources[-1].name.endswith(".return") else None
        operations = tuple(map(self._operation, sources))
        if results is None:
            self.problems.append(Problem(location, "a body must end with a return"))
        return Region(self._number(block.arguments), types, operations, results or ())

    def _operation(self, source: Any) -> Operation:
        location, attributes = self.locate(source.location, source.name), {}
        types, operand_types = self._typed(source.results, location), self._typed(source.operands, None)
        for key in source.attributes:
            try:
                attributes[key] = attribute_value(source.attributes[key], lambda: self._resources)
            except UnreadableError as error:
                self.problems.append(Problem(location, str(error)))
        name, attributes = support.resolved(source.name, attributes)
        regions = tuple(self.region(each, location) for each in source.regions)
        operands, results = self._number(source.operands), self._number(source.results)
        operation = Operation(name, operands, operand_types, results, types, attributes, regions, location)
        cause = BUFFERIZED if source.name.startswith(("lmhlo", "memref.")) else support.objection(operation)
        if cause and (name not in HANDLERS or all(each is not _UNKNOWN for each in (*types, *operand_types))):
            self.problems.append(Problem(location, cause))
        return operation

    def program(self) -> Program:
        """Only the functions that the main one reaches are read."""
        declared = [each.operation for each in self.module.body.operations if each.operation.name == "func.func"]
        sources = {each.attributes["sym_name"].value: each for each in declared}
        public = [name for name, each in sources.items() if "private" not in str(each.attributes.get("sym_visibility"))]
        if "main" not in sources and len(public) != 1:
            raise refusal(
                self.name, [Problem(Location(self.name), "it needs a function @main, or one public function")]
            )
        main, functions = "main" if "main" in sources else public[0], dict[str, Region]()
        pending: list[tuple[str, Location | None]] = [(main, None)]
        for name, caller in pending:
            if name not in functions:
                source, earlier = sources[name], len(self.problems)
                functions[name] = self.region(source.regions[0], self.locate(source.location, f"func.func @{name}"))
                calls = [each for each in functions[name].walk() if each.callee in sources]
                pending += [(str(each.callee), each.location if each.location.line else caller) for each in calls]
                self.problems[earlier:] = [  # the ops of JAX's own helpers have no line
                    Problem(at if at.line else caller or at, cause) for at, cause in self.problems[earlier:]
                ]
        program = Program(self.name, functions[main], functions)
        if problems := [*self.problems, *support.structural_problems(program)]:
            raise refusal(self.name, problems)
        return program


def read(source: Any, function_name: str | None = None) -> Program:
    """A module that JAX has just made of a function has that one's name, and its locations quote their lines."""
    name, data = _named_bytes(source)
    reader = _Reader(function_name or name, quotes_source=function_name is not None)
    cause = "malformed: the bytecode is damaged"
    if function_name or not data.startswith(parsing.BYTECODE) or not parsing.crashes(data):
        with parsing.new_context(), ir.Location.unknown():
            reader.parse(data)
            try:
                return reader.program()
            except RecursionError:
                cause = support.TOO_DEEP
            except (RuntimeError, UnicodeError):
                cause = "malformed: a name in it is not UTF-8"
    raise refusal(reader.name, [Problem(Location(reader.name), cause)])
