"""This module is now transport/direct/listener.py."""

from moose_runtime.transport.direct.listener import open_listener as _listen  # noqa: F401
