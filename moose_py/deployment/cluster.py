"""A connection to workers, on which models are deployed and found by name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moose_py.artifacts import plan_file
from moose_py.artifacts.manifest import Manifest
from moose_py.artifacts.program import Program, compile_program
from moose_py.client import cluster, repairs
from moose_py.client.dry_runs import DryRun
from moose_py.client.inventory import find_faults
from moose_py.client.processes import parties_among
from moose_py.client.remote import GrpcMooseRuntime
from moose_py.compiler.target import Target
from moose_py.deployment import dry_runs, old_versions, plans
from moose_py.deployment.deployed import DeployedModel, Version
from moose_py.deployment.labels import client_graphs
from moose_py.deployment.notice import DeployNotice, describe
from moose_py.deployment.old_versions import OldVersion
from moose_py.deployment.plans import Plan
from moose_py.deployment.registry import Registry, State
from moose_py.deployment.sharing import share_weights
from moose_py.errors import ModelError
from moose_py.ir import proto
from moose_py.predictors.base import Predictor
from moose_py.predictors.imported import OnnxPredictor
from moose_py.predictors.kinds import from_onnx
from moose_runtime.errors import RefusedError
from moose_runtime.storage.agreement import StorageFault
from moose_runtime.storage.models import MANIFEST, check_name


class Deployment(NamedTuple):
    name: str
    version: str
    disclosure: DeployNotice  # what it has made public, in words, and as its list of `exceptions`


class Listing(NamedTuple):
    name: str
    version: str
    state: State
    created: str  # in UTC; empty if the deploy is incomplete
    private: bool | None


class Cluster(GrpcMooseRuntime):
    """Takes the arguments of `GrpcMooseRuntime`, and does all that it does."""

    @property
    def _registry(self) -> Registry:
        """Changes go to every lane."""
        return Registry(list(map(self.on_lane, range(len(self.lanes)))), parties_among(self.identities))

    def model(self, name: str, *, labels_only: bool = False) -> DeployedModel:
        """The model on this lane. With `labels_only`, its scores are not revealed."""
        return DeployedModel(Registry([self], parties_among(self.identities)), name, labels_only)

    def dry_run_model(self, model: str | Predictor, x: Any, *, labels_only: bool = False) -> DryRun:
        """Find all that would stop a prediction by a deployed model, or by a predictor, as `dry_run` does.

        No row is sent, and none counts against a limit. `labels_only` is for a deployed model.
        """
        if isinstance(model, Predictor):
            return dry_runs.of_predictor(model, [x], self)
        return dry_runs.of_deployed(
            self,
            model,
            lambda: self.model(model, labels_only=labels_only).live(),
            lambda _: [x],
            lambda _: dry_runs.rows_in(x),
        )

    def version(self, name: str, version: str, labels_only: bool = False) -> Version:
        return Version(Registry([self], parties_among(self.identities)), name, version, labels_only)

    def _plan(self, model: Any, private: bool, sample: Any, pad: Any, batch_sizes: Sequence[int] | None) -> Plan:
        predictor = model if isinstance(model, Predictor) else from_onnx(model, private=private)
        if pad is not None:
            if not isinstance(predictor, OnnxPredictor) or not private:
                raise ModelError("Only a private forest can be padded.")
            predictor = predictor.padded(pad)
        return plans.plan(predictor, parties_among(self.identities), private, sample, batch_sizes)

    def _programs(self, planned: Plan) -> Iterator[Program]:
        """All that clients may run."""
        for graph in planned.graphs.values():
            for each in client_graphs(proto.from_bytes(proto.to_bytes(graph, locations=False))):
                yield compile_program(each, self.target)

    def deploy(
        self,
        model: Any,
        name: str,
        *,
        private: bool = True,
        sample: Any = None,
        pad: tuple[int, int] | None = None,
        batch_sizes: Sequence[int] | None = None,
        plan: str | os.PathLike[str] | None = None,
        review: Callable[[DeployNotice], object] | None = None,
    ) -> Deployment:
        """Share a predictor, or what `from_onnx` takes, and make it the live version of `name`.

        `pad` gives the trees, and the nodes of each, that a forest is to seem to have. With `plan`, nothing is
        deployed: that file gets the model's programs, for the parties to approve. `review` is told what will be public
        before any of it is sent or written, and stops the deploy if it raises an error.
        """
        check_name(name)
        approvers = [] if plan else self._registry.unapproving(name)  # so that a refusal comes before the slow work
        planned = self._plan(model, private, sample, pad, batch_sizes)
        disclosure = describe(planned)
        if review:
            review(disclosure)
        if plan:
            columns = plan_file.columns_taken(planned.manifest.interface.client)
            plan_file.write(Path(plan), name, self._programs(planned), columns)
            return Deployment(name, "", disclosure)
        if approvers and (
            missing := self._registry.unapproving(name, [each.digest for each in self._programs(planned)])
        ):
            raise RefusedError(
                f"The approval of {' and '.join(missing)} is missing for the programs of {name!r}. Send them the file "
                "that the same command writes with --plan FILE, for `moose approve`."
            )
        version = planned.manifest.version
        try:
            self._stage(name, planned)
        except BaseException:
            self._registry.discard(name, version)
            raise
        self._registry.activate(name, version)
        return Deployment(name, version, disclosure)

    def _stage(self, name: str, planned: Plan) -> None:
        version = planned.manifest.version
        self._registry.upload(name, version, MANIFEST, planned.manifest.encoded)
        for size, graph in planned.graphs.items():
            self._registry.upload(name, version, f"graph-{size}", proto.to_bytes(graph, locations=False))
        share_weights(planned.weights, [lane.for_model(name, version) for lane in self._registry.lanes])

    def models(self, name: str = "") -> list[Listing]:
        """Every version of every model, or of one, from the oldest on."""
        listings = []
        for each, versions in self._registry.survey(name).items():
            for version, state in versions.items():
                manifest = (
                    None if state == "incomplete" else Manifest.from_bytes(self._registry.manifest(each, version))
                )
                details = (manifest.created, manifest.private) if manifest else ("", None)
                listings.append(Listing(each, version, state, *details))
        return listings

    def old_versions(self, name: str = "") -> list[OldVersion]:
        """List the versions, of every model or of one, that release 0.1.0 deployed and that may publish too much.

        Each has a `name`, a `version`, and says what it `may_publish`. Deploy the model again, and remove them.
        """
        found = (
            old_versions.examine_deployed(self._registry, each, version)
            for each, versions in self._registry.survey(name).items()
            for version, state in versions.items()
            if state != "incomplete"
        )
        return list(filter(None, found))

    def model_faults(self, name: str = "") -> list[StorageFault]:
        """Say why a model, or any, has no live version, where that is because a party has lost it."""
        return self._registry.faults(name)

    def rollback(self, name: str, version: str | None = None) -> str:
        """Make another version live: by default, the one deployed before the live one. Returns it."""
        return self._registry.rollback(name, version)

    def remove(self, name: str, version: str | None = None) -> None:
        """Delete a model's shares, or those of one version that is not live. A version's first digits will do."""
        self._registry.remove(name, version)

    def storage_faults(self) -> list[StorageFault]:
        """List what is out of date, damaged or gone on this lane, of the secrets and models that the caller may use.

        Each fault has a `party`, a `message` with the remedy, and says whether it `is_repairable`.
        """
        return find_faults(self)

    def repair(self, party: str) -> list[str]:
        """Rebuild all that `party` has lost, on every lane, from the other two parties. Nothing is revealed.

        Returns what was repaired, in words. Raises `RefusedError` unless all policies allow it. If some item cannot
        be rebuilt, its error is raised after the rest are repaired.
        """
        return list(repairs.repair(self, party))

    def refresh(self, *keys: str, models: Sequence[str] = ()) -> list[str]:
        """Give these stored secrets and models new shares on every lane; or all of them, if none is named.

        The values stay the same, and shares from before are of no use with those from after. Returns what was
        refreshed, in words, and raises as `repair` does.
        """
        return list(repairs.refresh(self, keys, models))


def connect(path: str | os.PathLike[str], *, target: Target | None = None) -> Cluster:
    """The workers in a cluster file. Its `certs` folder is relative to the file."""
    return cluster.connect_as(Cluster, path, target)
