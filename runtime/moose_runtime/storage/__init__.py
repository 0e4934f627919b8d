"""Where a host keeps the values that computations load and save."""

from moose_runtime.storage.base import Storage, describe, to_layout
from moose_runtime.storage.folder import FolderStorage
from moose_runtime.storage.memory import MemoryStorage

__all__ = ["FolderStorage", "MemoryStorage", "Storage", "describe", "to_layout"]
