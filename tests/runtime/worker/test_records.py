"""What a worker writes down about a run outlasts the worker."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from unittest import mock

import pytest

import moose_py as pm
from moose_runtime.worker.audit import Audit
from moose_runtime.worker.ledger import Ledger

CRASH = """
import os, sys
from moose_runtime.worker.ledger import Ledger
ledger = Ledger(sys.argv[1])
ledger.use_rows("partner", "credit", 4, 9, trial=False)
ledger.use_rows("partner", "credit", 4, 9, trial=True)
ledger.claim_run(b"first")
os._exit(0)
"""


def test_run_ids_and_rows_outlast_a_crash(tmp_path):
    subprocess.run([sys.executable, "-c", CRASH, tmp_path / "ledger"], check=True)
    with closing(Ledger(tmp_path / "ledger")) as ledger:
        ledger.claim_run(b"second")
        for run_id in (b"first", b"second"):
            with pytest.raises(pm.RefusedError, match="accepted before"):
                ledger.claim_run(run_id)
        with pytest.raises(pm.RefusedError, match="5 of its 9 rows left"):
            ledger.use_rows("partner", "credit", 6, 9, trial=False)


def test_rows_are_counted_on_the_disk_itself(tmp_path):
    database = sqlite3.connect(tmp_path / "ledger", isolation_level=None)
    with mock.patch.object(sqlite3, "connect", return_value=database), closing(Ledger(tmp_path / "ledger")) as ledger:
        for run_id in (b"first", b"second"):
            ledger.claim_run(run_id)
            ledger.use_rows("partner", "credit", 1, 9, trial=False)
            assert database.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL


def test_the_audit_log_is_private_and_can_be_rotated(tmp_path):
    audit = Audit("alice", path := tmp_path / "audit.log")
    audit.record("one")
    path.rename(tmp_path / "old")
    audit.record("two")
    audit.record("three")
    assert [len(each.read_text().splitlines()) for each in (tmp_path / "old", path)] == [1, 2]
    assert path.stat().st_mode & 0o077 == 0
    path.unlink()
    path.mkdir()
    with pytest.raises(pm.StorageError, match="cannot write its audit log"):
        audit.record("four", vital=True)
