"""An identity that may only deploy a model can store shares of that model, and can get nothing out of a worker."""

from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import moose_py as pm
from moose_py.artifacts import program_file
from moose_py.deployment.plans import Weight
from moose_py.deployment.sharing import share_weights
from moose_py.dsl.boundary import CALLER
from moose_py.predictors import Cluster, LinearRegressor
from moose_runtime.executor import Executor
from moose_runtime.graph import NOTHING, Boundary, Instruction, PhysicalGraph
from moose_runtime.kernels.randomness import KEY
from moose_runtime.launch import Launcher
from moose_runtime.layouts import check_layouts
from moose_runtime.program import digest_of, write_manifest
from moose_runtime.protos.worker_pb2 import ModelRequest, ModelVersion
from moose_runtime.storage.shares.share import TAG
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.tls.issuing import issue
from moose_runtime.values import Layout
from moose_runtime.worker.deploying import check_only_stores_shares
from tests.golden.samples import COMMITS, GOLDEN
from tests.placements import alice, bob, carole, dave, rep
from tests.runtime.sites import PARTIES, audit_of

WORDS, VERSION = Layout("uint64", (4,)), "0" * 64
TOY = ModelVersion(name="toy", version=VERSION)
POLICY = """version = 1
[identities.bank]
programs = "any"
deploy = ["credit"]
models.credit = {}
[identities.intern]
deploy = ["toy"]
"""


def step(kernel, layout, /, *inputs, **attributes):
    return Instruction(kernel, inputs, attributes, layout, 0)


def saving(first, second, tag, players=PARTIES, key="w", ring="uint64"):
    about = {"key": key, "dtype": "int64", "players": players, "holder": "alice", "ring": ring}
    return step("save_share", NOTHING, first, second, tag, **about)


OWN_KEY, BOBS_KEY, SENT, MASK, OWN_TAG = 0, 2, 3, 4, 5
HONEST = [
    step("random.key", KEY),
    step("send", NOTHING, OWN_KEY, peer="bob"),
    step("receive", KEY, peer="bob"),
    step("receive", WORDS, peer=CALLER.name),
    step("random.draw", WORDS, BOBS_KEY, nonce=1, **WORDS._asdict()),
    step("random.draw", TAG, OWN_KEY, nonce=2, **TAG._asdict()),
    step("ring.add", WORDS, SENT, MASK),
    saving(SENT, 6, OWN_TAG),
]
NEXT = len(HONEST)
SHARE = {"key": "w", "dtype": "int64", "players": PARTIES, "holder": "alice", "part": 0}
FORBIDDEN = [
    *(([step("send", NOTHING, value, peer=CALLER.name)], "send to the caller") for value in (OWN_KEY, SENT, MASK)),
    *(([step("send", NOTHING, OWN_KEY, value, peer="carole")], "fresh key") for value in (BOBS_KEY, SENT, MASK)),
    ([step("send", NOTHING, OWN_KEY, peer="dave")], "fresh key to a player"),
    ([step("receive", WORDS, peer="bob")], "neither the caller's nor a player's key"),
    ([step("receive", KEY, peer="dave")], "neither the caller's nor a player's key"),
    ([step("ring.negate", KEY, BOBS_KEY)], "other than to draw masks"),
    ([saving(BOBS_KEY, BOBS_KEY, OWN_TAG, ring="uint8")], "does not come from the caller"),
    ([saving(SENT, MASK, OWN_TAG)], "does not come from the caller"),
    ([saving(SENT, SENT, OWN_TAG, ("alice", "bob", CALLER.name))], "make the caller a player"),
    ([step("receive", TAG, peer=CALLER.name), saving(SENT, SENT, NEXT)], "tag that the players have not drawn"),
    ([step("load", WORDS, key="w", query="")], "use `load`"),
    ([step("load_share", WORDS, **SHARE)], "use `load_share`"),
    ([step("load_tag", TAG, key="w")], "use `load_tag`"),
    ([step("save", WORDS, SENT, key="w")], "use `save`"),
    ([step("output", WORDS, SENT, name="w")], "use `output`"),
    ([step("argument", WORDS, name="w")], "use `argument`"),
    ([step("ring.multiply", WORDS, SENT, MASK)], "use `ring.multiply`"),
]


def judge(graph, caller=CALLER.name):
    check_layouts(graph)
    check_only_stores_shares(graph, caller)


@pytest.mark.parametrize(("more", "cause"), FORBIDDEN, ids=[cause for _, cause in FORBIDDEN])
def test_one_more_instruction_is_refused(more, cause):
    judge(PhysicalGraph("alice", tuple(HONEST)))
    with pytest.raises(pm.RefusedError, match=f"Instruction {NEXT + len(more) - 1} would .*{cause}"):
        judge(PhysicalGraph("alice", (*HONEST, *more)))


def test_the_compilers_graphs_pass_for_every_kind_of_weight():
    other = pm.replicated_placement("other", [carole, dave, alice])
    dtypes = [pm.fixed(14, 23), pm.fixed(24, 40), pm.int8, pm.uint8, pm.int64, pm.bool_]
    kinds = [
        (shape, dtype, trio) for shape in ((), (0, 2), (16,), (3, 70)) for dtype in dtypes for trio in (rep, other)
    ]
    weights = {str(n): Weight(np.zeros(shape), dtype, trio) for n, (shape, dtype, trio) in enumerate(kinds)}
    runtime = pm.LocalMooseRuntime([alice, bob, carole, dave], local=CALLER)
    with mock.patch.object(runtime, "run") as run:
        share_weights(weights, [runtime])
    for host in (*PARTIES, "dave"):
        judge(run.call_args.args[0].graphs[host])


@pytest.mark.parametrize("commit", COMMITS)
def test_the_graphs_of_earlier_releases_pass(commit):
    """`deposit` has a host outside the three save its arguments, as a deploy does."""
    graphs = program_file.contents(GOLDEN / commit / "owner/deposit.moose").graphs
    for host in PARTIES:
        judge(PhysicalGraph.from_bytes(graphs[host]), "owner")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Three workers under TLS, which have just used the shares of the bank's model."""
    root = tmp_path_factory.mktemp("site")
    issue(root / "certs", [*PARTIES, "bank", "intern"])
    (root / "policy.toml").write_text(POLICY)
    storage, settings = {}, {name: {"policy": root / "policy.toml"} for name in PARTIES}
    for name in PARTIES:
        storage[name] = root / name
        storage[name].mkdir()
    with ExitStack() as stack:
        workers = stack.enter_context(pm.LocalWorkers(certs=root / "certs", storage=storage, settings=settings))
        bank, intern = (
            stack.enter_context(Cluster(workers.addresses, certs=root / "certs" / name)) for name in ("bank", "intern")
        )
        bank.deploy(LinearRegressor([[2.0, -3.0]], [0.5]), "credit", batch_sizes=[1])
        for name in PARTIES:
            intern.ask_about_models(ModelRequest(host=name, model=TOY, append={"file": "manifest", "data": b"x"}))

        def check_bank():
            np.testing.assert_allclose(bank.model("credit").predict(np.ones((1, 2)))["variable"], -0.5, atol=1e-4)

        check_bank()
        yield SimpleNamespace(root=root, intern=intern, check_bank=check_bank)


def ask_alice_for(value, steps, cluster):
    """Run `steps` on alice as a deploy of `toy`, with a send of the last one's result to the caller."""
    theirs = PhysicalGraph("alice", (*steps, step("send", NOTHING, len(steps) - 1, peer=CALLER.name)))
    own = PhysicalGraph(CALLER.name, (step("receive", value, peer="alice"), step("output", value, 0, name="it")))
    graphs = {"alice": theirs.to_bytes()}
    manifest = write_manifest("", b"", graphs)
    program = SimpleNamespace(
        digest=digest_of(manifest), manifest=manifest, encoded_graphs=graphs, layouts={"alice": Boundary({}, {})}
    )
    with closing(Dialer(cluster.credentials, insecure=False)) as dialer:
        return Launcher(dialer, {"alice": cluster.addresses["alice"]}, Executor(own), model=TOY).run(program)


@pytest.mark.parametrize(
    ("words", "error", "cause"),
    [(0, pm.ProgramError, "not the words of its `shape`"), (64, pm.RefusedError, "would send to the caller")],
)
def test_a_deployer_cannot_read_a_workers_memory(site, words, error, cause):
    """NumPy unpacks an array of no words into whatever the heap holds, which may be another model's shares."""
    packed, flags = Layout("bits", (words,)), Layout("bool", (4096,))
    steps = [step("zeros", packed, **packed._asdict()), step("bits.unpack", flags, 0, shape=flags.shape)]
    with pytest.raises(error, match=cause) as caught:
        ask_alice_for(flags, steps, site.intern)
    assert caught.value.party == "alice"
    record = audit_of(site.root / "alice")[-1]
    assert (record["event"], record["identity"]) == ("run refused", "intern")
    site.check_bank()


def test_a_deployer_can_store_its_own_shares(site):
    share_weights({"w": Weight(np.arange(3), pm.int64, rep)}, [site.intern.for_model("toy", VERSION)])
    assert all((site.root / name / ".models/toy" / VERSION / "w.share").exists() for name in PARTIES)
