"""A faulty settings file, policy or cluster file is refused, with its path, the key and what the key takes."""

import re

import pytest

import moose_py as pm
from moose_runtime.config import Reloading
from moose_runtime.worker.policy import Policy
from moose_runtime.worker.settings import read_settings

READERS = {"worker": lambda path: read_settings(path, {}), "policy": Policy.read, "cluster": pm.connect}


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("worker", 'file = "x"', "`file` is not one of"),
        ("worker", "limits.run = 1", "`limits.run` is not one of runs, queue"),
        ("worker", "limits.runs = true", "`limits.runs` must be a whole number, 1 or more"),
        ("worker", "limits.drain_seconds = nan", "`limits.drain_seconds` must be a number of seconds"),
        ("worker", "limits = 3", "`limits` must be a table"),
        ("worker", "peers.bob = 1", "`peers.bob` must be a string"),
        ("worker", r'storage = "a\u0000"', "`storage` must be a string"),
        ("worker", "direct = -1", "`direct` must be a port from 0 to 65535, or true or false"),
        ("worker", 'broker.adress = "x:1"', "`broker.adress` is not one of address"),
        ("policy", 'identities.a.identity = "b"', "`identities.a.identity` is not one of programs"),
        ("policy", "identities.a.repair = 1", "`identities.a.repair` must be true or false"),
        ("policy", "identities.a.load = [1]", "`identities.a.load` must be a list of strings"),
        (
            "policy",
            "identities.a.models.m.rows = 1.0",
            "`identities.a.models.m.rows` must be a whole number, 0 or more",
        ),
        ("policy", "[identities.Bob]", "An identity is in lower case"),
        ("cluster", "wait = -1", "`wait` must be a number of seconds"),
        ("cluster", "workers.bob = [1]", "`workers.bob` must be an address of the form HOST:PORT, or a list"),
        ("cluster", "broker.ca = 1", "`broker.ca` must be a string"),
    ],
)
def test_an_error_names_the_file_and_the_key(kind, text, message, tmp_path):
    path = tmp_path / f"{kind}.toml"
    path.write_text(f"version = 1\n{text}")
    with pytest.raises(pm.ConfigurationError, match=re.escape(f"{path}: {message}")):
        READERS[kind](path)


def test_a_variable_is_read_as_its_setting_takes_it(monkeypatch):
    variables = {"NAME": "1", "INSECURE": "1", "DIRECT": "1", "LIMITS_DRAIN_SECONDS": "0.5", "LOG_FORMAT": "json"}
    for key, text in (variables | {"BROKER_ADDRESS": "x:1", "BROKER_PASSWORD": "true"}).items():
        monkeypatch.setenv(f"MOOSE_WORKER_{key}", text)
    settings = read_settings(None, {"listen": "x:1"})
    assert (settings.name, settings.insecure, settings.direct, settings.log_format) == ("1", True, 1, "json")
    assert (settings.limits.drain_seconds, settings.broker.password) == (0.5, "true")


def test_a_variable_that_is_not_text_is_refused(monkeypatch):
    monkeypatch.setenv("MOOSE_WORKER_LOG_FORMAT", "\udcff")
    with pytest.raises(pm.ConfigurationError, match="MOOSE_WORKER_LOG_FORMAT"):
        read_settings(None, {"name": "alice", "listen": "x:1"})


def test_approvals_whose_entry_is_no_table_are_refused(tmp_path):
    (tmp_path / "policy.toml").write_text("version = 1")
    (tmp_path / "policy.approved.json").write_text('{"version": 2, "programs": [[1]]}')
    with pytest.raises(pm.ConfigurationError, match="not a list of approvals"):
        Policy.read(tmp_path / "policy.toml")


def test_no_fault_of_a_reader_keeps_the_previous_value(tmp_path):
    path = tmp_path / "number"
    path.write_text("1")
    number = Reloading(lambda: [path], lambda: int(path.read_text()), lambda previous, error: error.message)
    path.write_text("not a number")
    assert number() == number() == "A file cannot be read (ValueError)."
