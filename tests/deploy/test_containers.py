import subprocess

import pytest

from moose_py.demo import MODEL
from scripts.generate_protos import REPOSITORY
from tests.cli.commands import assert_demo_predictions

pytestmark = pytest.mark.containers


def compose(*arguments):
    command = ["docker", "compose", "--project-name", "moose-test", *arguments]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def first_run():
    try:
        yield compose("up", "--exit-code-from", "client")
    finally:
        compose("down", "--volumes")


def test_the_client_checks_its_predictions(first_run):
    assert "143 of 143 labels" in first_run and first_run.count("listening with mutual TLS") == 3


def test_a_second_start_agrees_with_onnxruntime(first_run):
    options = ["--rm", "-T", "--volume", f"{MODEL}:/data/model.onnx:ro"]
    command = ["moose", "predict", "/data/model.onnx", "/data/rows.csv", "--cluster", "/data/cluster.toml"]
    compose("up", "--detach", "--wait", "alice", "bob", "carole")
    assert_demo_predictions(compose("run", "--no-deps", *options, "client", *command))


@pytest.mark.parametrize("party", ["alice", "bob", "carole", "client"])
def test_a_container_sees_only_its_own_key_and_data(first_run, party):
    script = "id -u; find / -path /proc -prune -o \\( -name key.pem -o -name ca.key -o -name rows.csv \\) -print; true"
    user, *files = compose("run", "--rm", "-T", "--no-deps", party, "sh", "-c", script).split()
    assert user != "0"
    assert sorted(files) == ["/certs/key.pem", *(["/data/rows.csv"] if party == "client" else [])]
