"""Reads the keys of an XGBoost model with their types checked, and finds the keys that nothing has read."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from moose_py.errors import ModelError
from moose_py.frontends.onnx.xgboost import ubjson
from moose_runtime.values import Array

_MOST_LISTED = 10


def refusal(cause: str) -> ModelError:
    """Return the error for a model that cannot be read."""
    return ModelError(f"The XGBoost model cannot be read: {cause}.")


def is_json(start: bytes) -> bool:
    """Return whether a file opens as JSON or UBJSON does. No ONNX file opens with a brace or a bracket."""
    text = start.decode(json.detect_encoding(start), errors="replace")
    return text.lstrip(" \t\r\n").startswith(("{", "["))


def parse_document(data: bytes) -> dict[str, Any]:
    """Parse a JSON or UBJSON object, or raise an error that says where it is broken."""
    try:
        document = ubjson.loads(data) if ubjson.opens_an_object(data) else json.loads(data)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        remedy = "The file may have been cut short or edited, so save or copy it again"
        raise refusal(f"its JSON is broken at {place}: {error.msg.removesuffix(' at')}. {remedy}") from None
    except UnicodeDecodeError as error:
        raise refusal(f"it holds bytes that are not {error.encoding.upper()} text") from None
    except RecursionError:
        raise refusal(ubjson.TOO_DEEP) from None
    except ValueError as error:
        raise refusal(str(error)) from None
    if not isinstance(document, dict):
        raise refusal("it is not a JSON object. `dump_model` leaves out what predictions need, so use `save_model`")
    return document


class Section:
    """A JSON object that knows its place in the model, and which of its keys have been read."""

    def __init__(self, fields: dict[str, Any], path: str = "") -> None:
        self._fields, self._path = fields, path
        self._unread = dict.fromkeys(fields)
        self._children: list[Section] = []

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def keys(self) -> list[str]:
        return list(self._fields)

    def ignore(self, *keys: str) -> None:
        """Declare that these keys, where present, have no effect on predictions."""
        for key in keys:
            self._unread.pop(key, None)

    def fault(self, key: str, cause: str) -> ModelError:
        """Return the error that names a key by its whole path."""
        return refusal(f"`{self._path}{key}` {cause}")

    def _read(self, key: str, kind: Any, description: str) -> Any:
        """Return a key's value and mark it as read, or refuse one that is missing or not of that kind."""
        if key not in self._fields:
            raise self.fault(key, "is missing")
        if not isinstance(self._fields[key], kind):
            raise self.fault(key, f"must be {description}")
        self._unread.pop(key, None)
        return self._fields[key]

    def section(self, key: str, optional: bool = False) -> Section:
        """Return the object under a key. An `optional` one that is missing is empty."""
        fields = {} if optional and key not in self else self._read(key, dict, "an object")
        self._children.append(Section(fields, f"{self._path}{key}."))
        return self._children[-1]

    def sections(self, key: str) -> list[Section]:
        """Return the list of objects under a key."""
        items = self._read(key, list, "a list of objects")
        if not all(isinstance(item, dict) for item in items):
            raise self.fault(key, "must be a list of objects")
        found = [Section(item, f"{self._path}{key}[{number}].") for number, item in enumerate(items)]
        self._children += found
        return found

    def text(self, key: str) -> str:
        return str(self._read(key, str, "text"))

    def texts(self, key: str, length: int) -> list[str]:
        """Return a list of that many strings, or an empty one if the model gives none."""
        items = self._read(key, list, "a list of text") if key in self else []
        if len(items) not in (0, length) or not all(isinstance(item, str) for item in items):
            raise self.fault(key, f"must be empty or a list of {length} strings")
        return items

    def integer(self, key: str, default: int | None = None, most: int = 1 << 32) -> int:
        """Return a count. XGBoost writes its parameters as text."""
        if default is not None and key not in self:
            return default
        digits = str(self._read(key, str | int, "a whole number"))
        if not (digits.isascii() and digits.isdigit()):
            raise self.fault(key, f"must be a whole number, not {digits[:40]!r}")
        if len(digits) > 40 or int(digits) > most:
            raise self.fault(key, f"is {digits[:40]}, and the limit is {most}")
        return int(digits)

    def _list(self, key: str, kinds: set[type], description: str, length: int | None) -> list[Any]:
        """Return a list whose items have one of these types, and which has that length if one is given."""
        items: list[Any] = self._read(key, list, description)
        if not kinds.issuperset(map(type, items)):
            raise self.fault(key, f"must be {description}")
        if length is not None and len(items) != length:
            raise self.fault(key, f"has {len(items)} entries, and {length} are needed")
        return items

    def integers(self, key: str, length: int | None = None) -> list[int]:
        return self._list(key, {int, bool}, "a list of whole numbers", length)

    def numbers(self, key: str, length: int | None = None) -> Array:
        try:
            return np.array(self._list(key, {int, float}, "a list of numbers", length), np.float64)
        except OverflowError:
            raise self.fault(key, "holds a number that no float can hold") from None

    def numbers_in_text(self, key: str) -> Array:
        """Return the numbers of a parameter such as "5E-1" or "[1E0,2E0]"."""
        try:
            return np.array([float(word) for word in self.text(key).strip("[] ").split(",")])
        except ValueError:
            raise self.fault(key, "must be a number, or a list of them") from None

    def _unread_keys(self) -> dict[str, str]:
        """Return the path of each unread key here and below. A key that every tree has is listed once."""
        found = {key: f"{self._path}{key[:80]}" for key in self._unread}
        for child in self._children:
            for key, path in child._unread_keys().items():
                found.setdefault(key, path)
        return found

    def refuse_unread_keys(self) -> None:
        """Refuse the model if it has a key that was neither read nor ignored."""
        if paths := list(self._unread_keys().values()):
            listed = ", ".join(f"`{path}`" for path in paths[:_MOST_LISTED])
            raise refusal(
                f"it is not known what {listed} would do to its predictions. "
                "Train it with a version of XGBoost that docs/xgboost.md lists"
            )
