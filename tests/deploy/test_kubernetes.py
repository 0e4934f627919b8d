"""The manifests, as Kustomize builds them, against Kubernetes' own schemas and against what a worker reads."""

import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from moose_runtime.worker.policy import Policy
from moose_runtime.worker.settings import read_settings
from scripts.generate_protos import REPOSITORY

pytestmark = pytest.mark.manifests


@pytest.mark.parametrize("party", ["alice", "bob", "carole"])
def test_a_partys_manifests(party, tmp_path, monkeypatch):
    command = ["kustomize", "build"] if shutil.which("kustomize") else ["kubectl", "kustomize"]
    built = subprocess.check_output([*command, REPOSITORY / "deploy/kubernetes" / party])
    resources = {each["kind"]: each for each in yaml.safe_load_all(built)}
    assert set(resources) == {"Namespace", "ConfigMap", "Service", "StatefulSet", "NetworkPolicy"}
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.32", strict=True)
    pod = resources["StatefulSet"]["spec"]["template"]
    assert resources["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert resources["ConfigMap"]["metadata"]["name"] == "moose-config"

    for name, text in resources["ConfigMap"]["data"].items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("MOOSE_WORKER_NAME", pod["metadata"]["labels"]["moose/party"])
    monkeypatch.setenv("MOOSE_WORKER_LANE", "1")
    settings = read_settings(str(tmp_path / "worker.toml"), {})
    assert settings.peers[settings.name] == f"moose-1.moose.{resources['Service']['metadata']['namespace']}.svc:50000"
    rules = resources["NetworkPolicy"]["spec"]
    for opened in (resources["Service"]["spec"], rules["ingress"][0], rules["egress"][0]):
        assert settings.direct in [each["port"] for each in opened["ports"]]
    assert Policy.read(settings.policy).rights == {}

    pod["spec"]["containers"][0]["livenessProbe"]["perodSeconds"] = 1
    with pytest.raises(kubernetes_validate.utils.ValidationError):
        kubernetes_validate.validate(resources["StatefulSet"], "1.32", strict=True)
