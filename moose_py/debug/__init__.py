"""Finds the line at which a secret computation goes wrong, on data that you hold."""

from moose_py.debug.comparison import Report, compare
from moose_py.debug.hosting import HostRuntime, on_host
from moose_py.debug.inspection import Inspection, inspect
from moose_py.dsl.watches import watch

__all__ = ["HostRuntime", "Inspection", "Report", "compare", "inspect", "on_host", "watch"]
