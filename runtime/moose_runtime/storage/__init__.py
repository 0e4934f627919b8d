"""A storage is where a host keeps the values that computations load and save.

`base` defines the interface, which `memory` and `folder` implement. A folder holds .npy files, `tables`, the `shares`
of secrets, and deployed `models`.
"""

from moose_runtime.storage.base import Storage
from moose_runtime.storage.conversion import describe, to_layout
from moose_runtime.storage.folder import FolderStorage
from moose_runtime.storage.memory import MemoryStorage

__all__ = ["FolderStorage", "MemoryStorage", "Storage", "describe", "to_layout"]
