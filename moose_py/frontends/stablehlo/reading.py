"""Reads text, bytecode or a portable artifact into a parsed module, or into one error that lists every cause."""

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
from moose_py.frontends.stablehlo.float_formats import without_float_bits
from moose_py.frontends.stablehlo.hints import has_no_effect, unknown_cause, unknown_on_symbol
from moose_py.frontends.stablehlo.parsing import MOST_BRACKETS, nesting_problem
from moose_py.frontends.stablehlo.syntax import (
    MlirType,
    MlirValueType,
    Operation,
    ParsedModule,
    Problem,
    Region,
    refusal,
)
from moose_py.ir.graph import Location

_UNKNOWN = MlirType((), np.dtype("int32"))  # stands for an unreadable type, so that reading can go on
_LONGEST_MESSAGE = 400
_BETALN = re.compile(r"_betaln(_\d+)?")  # from 0.12 on, JAX's function of this name relies on the bits of floats
_UNREADABLE_BYTECODE = (
    f"malformed: the bytecode is damaged, repeats its parts too often, or nests them past the limit of {MOST_BRACKETS}"
)


def _named_bytes(source: Any) -> tuple[str, bytes]:
    """Return a name for messages and the bytes, of a module that is given as text, bytes or a path."""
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


def _first_string(location: Any) -> str:
    """Return a location's file or name from its printed form, since jaxlib's accessors crash on bad UTF-8."""
    # MLIR escapes a byte as \XX and a backslash as \\. These become a URL's %XX, which `unquote` decodes.
    escaped = str(location).split('"')[1].replace("%", "%25").replace("\\\\", "%5C")
    return unquote(escaped.replace("\\", "%"))


def _position(location: Any) -> tuple[str, int] | None:
    """Return the innermost file and line of a location."""
    if isinstance(location, ir.FileLineColLoc):
        return _first_string(location), location.start_line
    if isinstance(location, ir.NameLoc):
        return _position(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return _position(location.callee) or _position(location.caller)
    return next(filter(None, map(_position, location.locations)), None) if isinstance(location, ir.FusedLoc) else None


def _label(location: Any) -> str:
    """Return the name in a location. Exporters name an op after the layer that it comes from."""
    parts = location.locations if isinstance(location, ir.FusedLoc) else [location]
    return next((_first_string(each) for each in parts if isinstance(each, ir.NameLoc)), "")


class _ModuleReader:
    """Converts MLIR's objects to those of `syntax`, and collects the problems that it meets."""

    def __init__(self, name: str, quotes_source: bool) -> None:
        self.name, self.quotes_source = name, quotes_source
        self.problems: list[Problem] = []
        self._numbers: dict[Any, int] = {}
        self._types: dict[Any, MlirValueType] = {}

    def locate(self, location: Any, what: str) -> Location:
        """Return the location to show for an op: its line of Python source, or else its line and `what` it is."""
        file, line = _position(location) or ("-", 0)  # "-" is also MLIR's name for text that came from no file
        if self.quotes_source and (quoted := line_at(file, line)).text:
            return quoted
        label = _label(location)
        return Location(self.name if file == "-" else file, line, f"{what} {label[:120]!r}" if label else what)

    def parse(self, data: bytes) -> None:
        """Set `module`, or raise a ModelError with MLIR's own diagnostics."""

        def note(diagnostic: Any) -> bool:
            with suppress(RuntimeError):  # it quotes bytes that are not UTF-8
                message = BUFFERIZED if "lmhlo" in diagnostic.message else f"malformed: {diagnostic.message}"
                # Rebuilding the location gives it its subclass, such as `FileLineColLoc`, which `_position` tests for.
                location = self.locate(ir.Location.from_attr(diagnostic.location.attr), "")
                self.problems.append(Problem(location, message[:_LONGEST_MESSAGE]))
            return True

        handler = ir.Context.current.attach_diagnostic_handler(note)
        try:
            self.module = parsing.parse_module(data)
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
        """The module's blobs by name, which MLIR's bindings give only as part of the printed module."""
        section = str(self.module).rpartition("dialect_resources")[2]
        return dict(re.findall(r'^\s*(.+?): "0x(\w*)"', section, re.MULTILINE))

    def _numbers_of(self, values: Any) -> tuple[int, ...]:
        """Return a number for each of MLIR's values."""
        return tuple(self._numbers.setdefault(value, len(self._numbers)) for value in values)

    def _types_of(self, values: Any, location: Location | None) -> tuple[MlirValueType, ...]:
        """Return the types of values. An operand's type is reported where it was made, so it needs no `location`."""
        types = []
        for source in (value.type for value in values):
            try:
                types.append(self._types.get(source) or self._types.setdefault(source, value_type(source)))
            except UnreadableError as error:
                if location:
                    self.problems.append(Problem(location, str(error)))
                types.append(_UNKNOWN)
        return tuple(types)

    def region(self, source: Any, location: Location) -> Region:
        """Convert a region, which must be one block that ends with a return."""
        if len(source.blocks) != 1 or not len(source.blocks[0].operations):
            self.problems.append(Problem(location, "a body must be one block"))
            return Region((), (), (), ())
        block = source.blocks[0]
        types, sources = self._types_of(block.arguments, location), [each.operation for each in block.operations]
        end = sources.pop() if sources[-1].name.endswith(".return") else None
        operations = tuple(map(self._operation, sources))
        if end is None:
            self.problems.append(Problem(location, "a body must end with a return"))
        elif unknown := [key for key in end.attributes if not has_no_effect("return", key)]:
            self.problems.append(Problem(self.locate(end.location, end.name), unknown_cause(unknown)))
        results = () if end is None else self._numbers_of(end.operands)
        region = without_float_bits(Region(self._numbers_of(block.arguments), types, operations, results))
        self.problems += support.bit_problems(region)
        return region

    def _check_symbol(self, source: Any, location: Location) -> None:
        """Check the attributes of a module or a function, and those of its arguments and results."""
        groups = [group for key in ("arg_attrs", "res_attrs") for group in source.attributes.get(key) or ()]
        if unknown := unknown_on_symbol([*source.attributes, *(each.name for group in groups for each in group)]):
            self.problems.append(Problem(location, unknown_cause(dict.fromkeys(unknown))))

    @cached_property
    def _functions(self) -> dict[str, Any]:
        declared = [each.operation for each in self.module.body.operations if each.operation.name == "func.func"]
        return {each.attributes["sym_name"].value: each for each in declared}

    def _transposes(self, function: str) -> bool:
        """Return whether a function transposes a tensor, itself or in the functions that it calls."""
        pending = [function]
        for name in pending:  # the list grows as calls are found
            for source in (each.operation for block in self._functions[name].regions[0].blocks for each in block):
                if source.name.endswith(".transpose"):
                    return True
                if source.name == "func.call" and (callee := source.attributes["callee"].value) not in pending:
                    pending.append(callee)
        return False

    def _is_betaln(self, callee: str, operands: tuple[MlirValueType, ...], results: tuple[MlirValueType, ...]) -> bool:
        """Return whether a call is of JAX's `betaln`, element by element.

        Its derivatives and its `vmap` over other axes have the same name, but take more operands or move their axes.
        """
        reals = [each for each in (*operands, *results) if isinstance(each, MlirType) and each.dtype.kind == "f"]
        if not _BETALN.fullmatch(callee) or (len(operands), len(results), len(reals)) != (2, 1, 3):
            return False
        return all(len(each.shape) in (0, len(reals[-1].shape)) for each in reals) and not self._transposes(callee)

    def _operation(self, source: Any) -> Operation:
        """Convert one op with its regions, and note why it cannot be imported, if it cannot."""
        location, attributes = self.locate(source.location, source.name), {}
        types, operand_types = self._types_of(source.results, location), self._types_of(source.operands, None)
        for key in source.attributes:
            try:
                attributes[key] = attribute_value(source.attributes[key], lambda: self._resources)
            except UnreadableError as error:
                self.problems.append(Problem(location, str(error)))
            except TypeError:  # jaxlib has no class for a dense constant of such elements
                self.problems.append(
                    Problem(location, f"`{key}` holds complex numbers or text, which are not supported")
                )
        name, attributes = support.resolve_handler(source.name, attributes)
        if name == "call" and self._is_betaln(str(attributes.get("callee")), operand_types, types):
            name, attributes = "betaln", {}
        regions = tuple(self.region(each, location) for each in source.regions)
        operands, results = self._numbers_of(source.operands), self._numbers_of(source.results)
        operation = Operation(name, operands, operand_types, results, types, attributes, regions, location)
        cause = BUFFERIZED if source.name.startswith(("lmhlo", "memref.")) else support.unsupported_reason(operation)
        if cause:
            self.problems.append(Problem(location, cause))
        return operation

    def program(self) -> ParsedModule:
        """Convert the main function, and the functions that it reaches."""
        sources = self._functions
        public = [name for name, each in sources.items() if "private" not in str(each.attributes.get("sym_visibility"))]
        if "main" not in sources and len(public) != 1:
            raise refusal(
                self.name, [Problem(Location(self.name), "it needs a function @main, or one public function")]
            )
        self._check_symbol(self.module.operation, self.locate(self.module.operation.location, "module"))
        main, functions = "main" if "main" in sources else public[0], dict[str, Region]()
        pending: list[tuple[str, Location | None]] = [(main, None)]
        for name, caller in pending:  # the list grows as calls are found
            if name not in functions:
                source, earlier = sources[name], len(self.problems)
                self._check_symbol(source, location := self.locate(source.location, f"func.func @{name}"))
                functions[name] = self.region(source.regions[0], location)
                calls = [each for each in functions[name].walk() if each.callee in sources]
                pending += [(str(each.callee), each.location if each.location.line else caller) for each in calls]
                self.problems[earlier:] = [  # the ops of JAX's own helpers have no line
                    Problem(at if at.line else caller or at, cause) for at, cause in self.problems[earlier:]
                ]
        program = ParsedModule(self.name, functions[main], functions)
        if problems := [*self.problems, *support.structural_problems(program)]:
            raise refusal(self.name, problems)
        return program


def _reason_not_to_parse(data: bytes) -> str | None:
    """Return why MLIR might crash on a module, or take without end."""
    if not data.startswith(parsing.BYTECODE):
        return nesting_problem(data)
    text, is_whole = parsing.printed_by_child(data)
    return nesting_problem(text) or (None if is_whole else _UNREADABLE_BYTECODE)


def read(source: Any, function_name: str | None = None) -> ParsedModule:
    """Return a parsed module, or raise one `ModelError` that lists every problem.

    `function_name` says that JAX has just made the module from that function. Such a module skips the checks that
    protect MLIR's parser, and its locations quote the Python source.
    """
    name, data = _named_bytes(source)
    reader = _ModuleReader(function_name or name, quotes_source=function_name is not None)
    if (cause := None if function_name else _reason_not_to_parse(data)) is None:
        with parsing.new_context(), ir.Location.unknown():
            reader.parse(data)
            try:
                return reader.program()
            except RecursionError:
                cause = support.TOO_DEEP
            except (RuntimeError, UnicodeError):
                cause = "malformed: a name in it is not UTF-8"
    raise refusal(reader.name, [Problem(Location(reader.name), cause)])
