"""A third protocol, which the compiler runs through the interface and one entry in the registry."""

from functools import reduce
from operator import add, sub
from types import MappingProxyType

import numpy as np
import pytest

import moose_py as pm
from moose_py.compiler.legalize import Legalizer
from moose_py.compiler.pipeline import simplify
from moose_py.ir.costs import Cost, CostModel
from moose_py.ir.placements import GroupPlacement
from moose_py.ir.text import from_text, to_text
from moose_py.protocols.circuit import Wire
from moose_py.protocols.interface import Protocol
from moose_py.protocols.registry import SECRET_PROTOCOLS
from tests.placements import alice, bob, carole, dave, on, rep


class AdditivePlacement(GroupPlacement):
    kind = "additive"
    is_secret = True


class AdditiveCosts(CostModel):
    product_elements = widening_rounds = 0

    def primitive(self, node, is_secret):
        return Cost()

    def comparison(self, width):
        return Cost()

    def selection_elements(self, terms):
        return 0

    def query_bits(self, rows):
        return 0

    def power_elements(self, powers, truncated):
        return 0


def masked_terms(site, x, owner, hosts):
    """One term for each host. They add up to `x`, and all but the last are random streams."""
    masks = [site.circuit.random(dict.fromkeys([owner, host]), x.layout) for host in hosts[:-1]]
    terms = [*masks, reduce(sub, masks, x).sent(owner, hosts[-1])]
    return [term.only(host) for term, host in zip(terms, hosts, strict=True)]


def add_terms(site, x, y):
    return [x[0] + y, *x[1:]] if isinstance(y, Wire) else list(map(add, x, y))


def scale_terms(site, x, public):
    return [term * public for term in x]


class AdditiveProtocol(Protocol):
    """3-out-of-3 sharing among honest owners, with linear ops only. A secret is a list of one wire for each host."""

    cost_model = AdditiveCosts
    rules = MappingProxyType({"ring_add": add_terms, "ring_mul": scale_terms})

    def share(self, site, x, owner, guarded):
        assert not guarded
        return masked_terms(site, x, owner, site.hosts)

    def reveal(self, site, x):
        holders = site.node.inputs[0].placement.hosts
        masks = [site.circuit.random([holders[n], holders[n - 1]], x[n].layout) for n in range(3)]
        sent = [(x[n] + masks[n] - masks[(n + 1) % 3]).sent(holders[n], *site.hosts) for n in range(3)]
        return reduce(add, sent).only(*site.hosts).disclosed()

    def load(self, site):
        address = {"key": site.node.attributes["key"], "query": ""}
        return [site.circuit.wire("load", [], site.layout, frozenset([host]), **address) for host in site.hosts]

    def save(self, site, x):
        for host, term in zip(site.hosts, x, strict=True):
            effect = site.circuit.wire("save", [term], term.layout, frozenset([host]), **site.node.attributes)
            site.circuit.effects.append(effect)
        return x


additive = AdditivePlacement("sums", (alice, bob, carole))
X, Y = np.uint64([1, 2, 2**63]), np.uint64([10, 20, 30])


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(SECRET_PROTOCOLS, AdditivePlacement.kind, AdditiveProtocol)


@pytest.fixture
def runtime():
    return pm.LocalMooseRuntime([alice, bob, carole, dave])


def test_it_shares_computes_and_reveals(runtime):
    result = runtime.run(on(additive, lambda x, y: (x + y) * 3 + 1, [pm.uint64] * 2), X, Y)
    assert np.array_equal(result.outputs["output_0"], (X + Y) * 3 + 1)
    assert list(map(str, result.program.disclosures)) == ["client learns uint64[3], revealed by sums"]


def test_it_stores_shares(runtime):
    runtime.run(on(additive, lambda x: (pm.save("kept", x), x)[1], [pm.uint64], client=alice), X)
    stored = [runtime.read_value_from_storage(host, "kept") for host in (alice, bob, carole)]
    assert np.array_equal(reduce(add, stored), X) and not any(np.array_equal(each, X) for each in stored)
    job = on(additive, lambda y: y + pm.load("kept", dtype=pm.uint64, shape=(3,)), [pm.uint64], client=alice)
    assert np.array_equal(runtime.run(job, Y).outputs["output_0"], X + Y)


def test_a_secret_reaches_another_protocol_only_by_a_reveal_that_the_program_states(runtime):
    def square(x, by_way_of):
        x = pm.identity(x + x, placement=by_way_of)
        with rep:
            return x * x

    result = runtime.run(on(additive, lambda x: square(x, alice), [pm.uint64], client=alice), Y)
    assert np.array_equal(result.outputs["output_0"], 4 * Y * Y)
    with pytest.raises(pm.TraceError, match=r"cannot move from additive sums.* without being revealed"):
        runtime.run(on(additive, lambda x: square(x, additive), [pm.uint64], client=alice), Y)


def test_a_primitive_without_a_rule_is_an_error_at_the_users_line(runtime):
    with pytest.raises(pm.TraceError, match=r"`equal` needs `ring_sub`, which additive sums.* lacks.*\n  test_inter"):
        runtime.run(on(additive, lambda x, y: x == y, [pm.uint64] * 2), X, Y)


def test_its_own_costs_choose_the_method():
    """Where nothing costs anything, the first method wins. A placement in the clear follows the replicated protocol."""
    text = to_text(pm.compile(on(rep, pm.sigmoid, [pm.fixed(14, 23)]), {"x0": np.zeros(9)}).logical)
    methods = {}
    for kind in ("additive", "replicated", "mirrored"):
        legalize = Legalizer(pm.Target())
        legalize(simplify(from_text(text.replace("replicated", kind))))
        methods[kind] = legalize.choices[0].method
    assert methods == {"additive": "polynomial", "replicated": "table", "mirrored": "table"}
