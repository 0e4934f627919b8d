"""The manifests, as Kustomize builds them, against Kubernetes' own schemas and against what a worker reads."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

import moose_py as pm
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.worker.policy import Policy
from moose_runtime.worker.settings import read_settings
from scripts.generate_protos import REPOSITORY
from tests.runtime.sites import PARTIES, separate_authorities


@pytest.mark.manifests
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


def project(secret, source, mount):
    """Update a volume as the API reference of SecretVolumeSource says, and in the kubelet's layout of links."""
    if not source.get("optional") and any(item["key"] not in secret for item in source["items"]):
        return  # the update fails, and the files stay as they are
    snapshot = Path(tempfile.mkdtemp(prefix="..", dir=mount))
    for item in source["items"]:
        if item["key"] in secret:
            (snapshot / item["path"]).parent.mkdir(exist_ok=True)
            (snapshot / item["path"]).write_bytes(secret[item["key"]])
    (mount / "..next").symlink_to(snapshot.name)
    (mount / "..next").replace(mount / "..data")
    for entry in snapshot.iterdir():
        if not (mount / entry.name).is_symlink():
            (mount / entry.name).symlink_to(f"..data/{entry.name}")


def test_an_authority_that_is_deleted_from_the_secret_is_not_trusted(tmp_path):
    pod = yaml.safe_load((REPOSITORY / "deploy/kubernetes/base/statefulset.yaml").read_text())["spec"]["template"]
    [source] = [volume["secret"] for volume in pod["spec"]["volumes"] if volume["name"] == "certs"]
    certs = separate_authorities(tmp_path / "certs", PARTIES)
    secret = {file.name: file.read_bytes() for file in (certs / "alice").rglob("*.pem")}
    (mount := tmp_path / "mount").mkdir()
    project(secret, source, mount)
    credentials = Credentials.reloading(mount, "alice")
    for name in ("bob", "carole"):
        certificate = (certs / name / "cert.pem").read_bytes()
        assert credentials().identify(certificate) == name
        del secret[f"{name}.pem"]
        project(secret, source, mount)
        with pytest.raises(pm.RefusedError, match="not trusted"):
            credentials().identify(certificate)
