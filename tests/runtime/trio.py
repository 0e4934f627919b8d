"""Three workers on threads of the test's process, which start in milliseconds and can be looked into."""

from contextlib import closing
from unittest import mock

import numpy as np
import pytest

import moose_py as pm
from moose_runtime.executor import Executor
from moose_runtime.transport.tls.issuing import issue
from moose_runtime.transport.tuning import DEFAULT_TUNING
from moose_runtime.worker.server import Worker
from moose_runtime.worker.settings import Settings
from tests.placements import on, rep
from tests.runtime.sites import PARTIES, Link, free_address, free_port

POLICY = 'version = 1\n[identities.client]\nprograms = "any"\nload = ["x"]\n[identities.mallory]\nprograms = "any"'

square = on(rep, lambda x: x * x, [pm.int64])


def assert_squares(runtime, x=7):
    assert np.array_equal(runtime.run(square, x).outputs["output_0"], x * x)


def fail_at_the_caller(runtime):
    """Run `square`, and have the caller's own host fail in an unforeseen way once the workers have started."""

    def run(executor, context, real=Executor.run):
        return 1 / 0 if executor.graph.host == "client" else real(executor, context)

    with mock.patch.object(Executor, "run", run), pytest.raises(ZeroDivisionError):
        runtime.run(square, 3)


def with_certificates(folder):
    issue(folder, [*PARTIES, "client", "mallory"])
    (folder / "policy.toml").write_text(POLICY)
    return folder


class Trio:
    """The workers named in `without` have direct links turned off. `tuning` is for the workers and their clients."""

    def __init__(self, stack, certs=None, without=(), tuning=DEFAULT_TUNING, **settings):
        self._tuning = tuning
        self._stack, self._certs, self._without, self.workers = stack, certs, without, {}
        self.addresses = {name: free_address() for name in PARTIES}
        self._settings = settings | ({"certs": certs, "policy": certs / "policy.toml"} if certs else {})
        for name in PARTIES:
            self.start(name)
        stack.callback(lambda: [each.stop() for each in self.workers.values()])

    def start(self, name, opens=True):
        direct = None if name in self._without else free_port()  # which is free on PROXY_HOST too
        settings = Settings(name, self.addresses[name], direct=direct, peers=self.addresses, **self._settings)
        self.workers[name] = Worker(settings, self._tuning)
        if opens:
            self.workers[name].open()

    def connect(self, direct=True, wait=0, **addresses):
        options = {"certs": self._certs, "timeout": 30, "wait": wait, "direct": direct, "tuning": self._tuning}
        return self._stack.enter_context(pm.GrpcMooseRuntime(self.addresses | addresses, **options))

    def proxy(self, name):
        """For the gRPC port alone."""
        return self._stack.enter_context(closing(Link(self.addresses[name]))).address
