"""The cluster file says where the workers and the broker are, and how to reach them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from msgspec import Meta, field

from moose_runtime import config
from moose_runtime.config import BrokerTable, Count, Seconds, Text, TomlTable
from moose_runtime.errors import ConfigurationError
from moose_runtime.transport.broker import Broker

if TYPE_CHECKING:
    from moose_py.client.remote import GrpcMooseRuntime
    from moose_py.compiler.target import Target

Connected = TypeVar("Connected", bound="GrpcMooseRuntime")

_Address = Annotated[str, Meta(description="an address of the form HOST:PORT")]
_Lanes = Annotated[list[str], Meta(description="a list with one for each lane")]


class ClusterFile(TomlTable, frozen=True):
    """The keys of a cluster file. Those that it leaves out get the defaults of `GrpcMooseRuntime`."""

    client: Text | None = None
    certs: Text | None = None
    insecure: bool | None = None
    direct: bool | None = None
    timeout: Seconds | None = None
    wait: Seconds | None = None
    lane: Count | None = None
    workers: dict[str, _Address | _Lanes] = field(default_factory=dict)
    broker: BrokerTable = BrokerTable()


def _beside(file: Path, relative: str) -> Path:
    """Find a path that the file names. If the file is a link, look beside the link, and then beside its target."""
    by_link, by_target = file.parent / relative, Path(os.path.realpath(file)).parent / relative
    return by_target if os.path.exists(by_target) and not os.path.exists(by_link) else by_link


def connect_as(cls: type[Connected], path: str | os.PathLike[str], target: Target | None) -> Connected:
    """Return a runtime of the class `cls` for the workers in a cluster file."""
    file = Path(path)
    with config.about(path):
        fields = config.read_toml(file)
        if not config.convert(fields, ClusterFile).workers:
            raise ConfigurationError(
                'It needs a [workers] table, with lines such as alice = "10.0.0.1:50000". '
                "`moose join` writes them from the parties' cards."
            )
        if "certs" in fields:
            fields["certs"] = _beside(file, fields["certs"])
        if "broker" in fields:
            table = fields["broker"]
            if "ca" in table:
                table["ca"] = _beside(file, table["ca"]).absolute()
            fields["broker"] = Broker.of(table)
        return cls(fields.pop("workers"), local=fields.pop("client", None), target=target, **fields)


def connect(path: str | os.PathLike[str], *, target: Target | None = None) -> GrpcMooseRuntime:
    """Return a runtime for the workers in a cluster file, without importing what deployed models need."""
    from moose_py.client.remote import GrpcMooseRuntime  # imported late, since `moose join` does not need it

    return connect_as(GrpcMooseRuntime, path, target)
