"""Finds the keys and settings that an organisation keeps in its folder."""

from __future__ import annotations

from pathlib import Path

from moose_py.client.cluster import ClusterFile
from moose_runtime import config
from moose_runtime.errors import ConfigurationError
from moose_runtime.worker.policy import Policy
from moose_runtime.worker.settings import SettingsFile


class Organisation:
    """One's own organisation, as the files in its folder describe it. `moose init` makes those that are missing.

    Attributes:
        runs_worker: Whether the folder has a worker's settings.
        name: The identity that the settings state, if they state one.
        certs: The folder of certificates that the settings name, or None if there are no settings yet.
        policy: The worker's policy file, if it has one.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.worker_file, self.cluster_file = folder / "worker.toml", folder / "cluster.toml"
        self.runs_worker = False
        self.name: str | None = None
        self.certs: Path | None = None
        self.policy: Path | None = None
        with config.about(self.cluster_file):
            if self.cluster_file.exists():
                cluster = config.convert(config.read_toml(self.cluster_file), ClusterFile)
                self.name, self.certs = cluster.client, self._certs_folder(cluster.certs)
        with config.about(self.worker_file):
            if self.worker_file.exists():
                worker = config.convert(config.read_toml(self.worker_file), SettingsFile)
                self.runs_worker = True
                self.name, self.certs = worker.name or None, self._certs_folder(worker.certs)
                self.policy = folder / worker.policy if worker.policy else None
        if self.policy:
            Policy.read(self.policy)  # which names any fault, before the file is edited

    def _certs_folder(self, setting: str | None) -> Path:
        if not setting:
            raise ConfigurationError("It names no `certs`, and cards are for TLS. Add that, or give another --dir.")
        return self.folder / setting
