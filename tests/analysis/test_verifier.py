"""What the verifier proves, and each way in which altered graphs are refused."""

import cProfile
import pstats
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

import moose_py as pm
from moose_py.analysis.privacy import conformance, dataflow, proof
from moose_py.artifacts.program import open_program
from moose_py.fixedpoint import primitives
from moose_py.ir.graph import Graph
from moose_py.protocols.replicated import shares, storing
from moose_runtime.graph import NOTHING, Instruction
from moose_runtime.kernels.checks import DIGEST
from moose_runtime.values import Layout
from tests.analysis import mutations
from tests.analysis.programs import FIXED, PROGRAMS, compiled, other
from tests.golden.lowering import TARGETS, compile_program, read_graphs, text
from tests.placements import EXACT, alice, bob, carole, client, dave, mir, rep

VALUES = Layout("uint64", (70,))
erin = pm.host_placement("erin")


def product(owners=(alice, bob), receiver=client):
    return compiled(lambda x, y: x * y, pm.int64, owners, receiver)


def position_of(program, host, kernel, layout=None, last=False):
    steps = program.graphs[host].instructions
    found = [n for n, step in enumerate(steps) if step.kernel == kernel and layout in (None, step.layout)]
    return found[-1 if last else 0]


def step(kernel, *inputs, layout=VALUES, origin=0, **attributes):
    return Instruction(kernel, inputs, attributes, layout, origin)


def forwarding(program, sender, position, receiver):
    """With one more message."""
    layout = program.graphs[sender].instructions[position].layout
    send, receive = step("send", position, layout=NOTHING, peer=receiver), step("receive", layout=layout, peer=sender)
    return mutations.appended(program, **{sender: [send], receiver: [receive]})


def refused(program, match):
    with pytest.raises(pm.PrivacyError, match=match) as caught:
        program.verify()
    return caught.value


@pytest.mark.exhaustive  # `tests.placements.run` verifies every op, dtype and method that the other tests run
def test_every_pinned_graph_is_proved():
    for name, graph in read_graphs().items():
        assert compile_program(text.from_text(graph), TARGETS.get(name.split()[-1], pm.Target())).verify().proved


def test_the_proof_says_what_it_rests_on():
    stochastic, exact = (compiled(lambda x, y: x * y, FIXED, target=each).verify() for each in (None, EXACT))
    assert any("one of each three holders of shares" in each for each in stochastic.proved)
    assert any("alice, bob and carole" in each for each in stochastic.assumed)
    assert any("the one that the program's steps define" in each for each in exact.assumed)
    [difference] = set(stochastic.assumed) - set(exact.assumed)
    assert "Stochastic rounding" in difference
    assert all(each in str(exact) for each in (*exact.proved, *exact.assumed))
    assert any("saves" in each for each in PROGRAMS["saving"]().verify().proved)


def test_several_placements_mirrored_copies_and_counts_are_proved():
    wider = pm.mirrored_placement("wider", [bob, dave, erin])

    @pm.computation
    def job(x: pm.Argument(client, FIXED), y: pm.Argument(dave, FIXED)):
        with rep:
            kept = pm.select(x * y, 0, x > 0)
        with mir:
            spread = pm.cast(pm.exp(pm.cast(kept, pm.float64)), FIXED)  # which one host computes and sends
        with wider:
            spread = pm.cast(pm.log(pm.cast(spread, pm.float64)), FIXED)
        with other:
            total = pm.sum(spread * kept)
        return [pm.identity(total, placement=each) for each in (alice, mir, client, erin)]

    runtime = pm.LocalMooseRuntime([alice, bob, carole, dave, erin])
    result = runtime.run(job, np.array([1.0, -1, 2]), np.array([0.5, 1, 1]))
    assert np.allclose(list(result.outputs.values()), 4.25, atol=1e-4)
    assert any("`select`" in each for each in result.program.verify().assumed)


@pytest.mark.parametrize("owner", [alice, bob, carole, client], ids=lambda each: each.name)
@pytest.mark.parametrize("receiver", [alice, bob, carole, client, mir], ids=lambda each: each.name)
def test_a_sum_that_has_one_share_twice_is_proved(owner, receiver):
    for function in (lambda x, y: x + x, lambda x, y: x + y + x, lambda x, y: x - x + y):
        assert compiled(function, pm.int64, (owner, bob), receiver).verify().proved


def test_a_value_that_reaches_one_host_by_two_moves_is_proved():
    @pm.computation
    def job(x: pm.Argument(client, pm.int64), y: pm.Argument(erin, pm.int64)):
        with rep:
            product = x * y
        with alice:
            difference = x - y + product
        with mir:
            total = x + y + product
        return difference, pm.identity(total, placement=carole)

    assert pm.compile(job, {"x": 1, "y": 2}).verify().proved


def test_a_message_that_is_added_twice_does_not_follow_from_the_sum():
    def doubling(host, each, emit):
        if each.kernel != "disclose":
            return None
        return emit("disclose", [emit("ring.add", each.inputs * 2)])

    refused(mutations.rewritten(product(), doubling), "client may learn of")


def test_rounding_is_assumed_harmless_on_integers_too():
    program = compiled(lambda x, y: primitives.digit(x, 10, 11, pm.int64), pm.int64)
    assert any("Stochastic rounding" in each for each in program.verify().assumed)
    assert not any("Stochastic rounding" in each for each in product().verify().assumed)


def test_a_failure_names_the_first_message_that_leaks_and_its_line():
    @pm.computation
    def job(x: pm.Argument(alice, pm.int64), y: pm.Argument(bob, pm.int64)):
        with rep:
            first = x * y
            second = first * first
            third = second * second
            fourth = third * third
        return pm.identity(fourth, placement=client)

    program = pm.compile(job, {"x": np.zeros(70, int), "y": np.zeros(70, int)})
    lines = {n: program.logical.nodes[draw.origin].location.text for n, (_, draw) in mutations.draws(program).items()}
    in_second, in_third = (next(n for n in lines if lines[n].startswith(name)) for name in ("second", "third"))
    error = refused(mutations.removed(mutations.removed(program, in_third), in_second), "may learn of")
    assert error.where.startswith("test_verifier.py:") and "second = " in error.where
    assert "second = " not in refused(mutations.removed(program, in_third), "may learn of").where


@pytest.mark.parametrize("receiver", ["bob", "carole", "client", "a stranger"])
def test_an_input_that_is_sent_in_the_clear(receiver):
    program = product()
    leaky = forwarding(program, "alice", position_of(program, "alice", "argument"), receiver)
    refused(leaky, f"{receiver} may learn of the argument 'x' of alice .* No mask covers")


def test_a_key_that_goes_to_the_third_party():
    program = product()
    leaky = forwarding(program, "alice", position_of(program, "alice", "random.key"), "carole")
    refused(leaky, "carole may learn of the argument 'y' of bob .* no mask under a key that they lack")


def test_a_share_that_is_harmless_alone_and_not_beside_a_party():
    program = product((client, client), dave)
    leaky = forwarding(program, "bob", position_of(program, "bob", "receive", VALUES), "erin")
    refused(leaky, "alice and erin may learn of the argument")


def test_a_disclosed_value_that_is_passed_on():
    program = product()
    refused(forwarding(program, "client", position_of(program, "client", "disclose"), "alice"), "disclosed to client")


def test_the_messages_of_a_reveal_that_are_passed_on():
    """Whoever may learn the sum could be corrupt or not, so neither case may excuse the other."""
    program = product((dave, dave))
    opened = program.graphs["client"].instructions[position_of(program, "client", "disclose")].inputs[0]
    refused(forwarding(program, "client", opened, "alice"), "may learn of")


def test_one_outside_host_learns_nothing_of_another():
    program = product((client, dave), alice)
    refused(forwarding(program, "dave", position_of(program, "dave", "argument"), "client"), "client may learn of")


def test_a_mask_that_its_receiver_knows_hides_nothing_from_it():
    program = product((client, bob), alice)
    mask, secret = (
        position_of(program, "bob", "receive", Layout("uint8", (16,))),
        position_of(program, "bob", "argument"),
    )
    end = len(program.graphs["bob"].instructions)
    steps = [
        step("random.draw", mask, nonce=999, **VALUES._asdict()),
        step("view", secret, dtype="uint64"),
        step("ring.add", end, end + 1),
    ]
    leaky = forwarding(mutations.appended(program, bob=steps), "bob", end + 2, "client")
    refused(leaky, "client may learn of the argument 'y' of bob")


def test_one_corrupt_party_in_each_of_two_placements():
    program = PROGRAMS["resharing"](receiver=erin)
    leaky = forwarding(program, "bob", position_of(program, "bob", "receive", VALUES), "dave")
    refused(leaky, "alice and dave may learn of")


def test_graphs_that_reveal_what_the_logical_graph_does_not():
    revealing, silent = product(receiver=client), product(receiver=dave)
    refused(replace(silent, graphs=revealing.graphs), "client learns a uint64.70. that the logical graph does not")
    unmarked = mutations.rewritten(revealing, lambda _, s, emit: s.inputs[0] if s.kernel == "disclose" else None)
    refused(unmarked, "client gives `output` a share")


def test_a_graph_that_is_replaced_after_a_proof_is_judged_again():
    program = product()
    assert program.verify() is program.verify()
    program.graphs.update(forwarding(program, "alice", position_of(program, "alice", "argument"), "bob").graphs)
    refused(program, "bob may learn of")


def test_one_disclosure_excuses_one_value():
    program = product()
    mark, secret = position_of(program, "client", "disclose"), position_of(program, "alice", "view")
    leaky = forwarding(program, "alice", secret, "client")
    again = program.graphs["client"].instructions[mark]._replace(inputs=(len(program.graphs["client"].instructions),))
    refused(mutations.appended(leaky, client=[again]), "does not disclose")


@pytest.mark.parametrize("at_once", [1, 4096])
def test_a_disclosure_of_another_input(at_once):
    def job(chosen):
        @pm.computation
        def two_results(x: pm.Argument(alice, pm.int64), y: pm.Argument(bob, pm.int64)):
            with rep:
                x, y = pm.identity(x), pm.identity(y)
                kept = pm.save("sum", x + y)
            return pm.identity((x, y)[chosen], placement=client), kept

        return pm.compile(two_results, {"x": np.zeros(3, int), "y": np.zeros(3, int)})

    program, message = replace(job(0), graphs=job(1).graphs), "depends on an input on which the logical one does not"
    refused(program, message)
    with pytest.raises(pm.PrivacyError, match=message):
        conformance.check_conformance(dataflow.link(program.logical, program.graphs), at_once)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda share: step("output", share, name="more"), "alice has a `output` that the logical graph lacks"),
        (lambda share: step("save", share, key="kept"), "alice has a `save` that the logical graph lacks"),
        (lambda share: step("load", key="other", query=""), "alice has a `load` that the logical graph lacks"),
        (lambda share: step("fixed.check", share, integ=9, frac=0, nominal=(9, 0)), "gives `fixed.check` a share"),
        (lambda share: step("send", share, layout=NOTHING, peer="bob"), "does not receive"),
        (lambda share: step("receive", peer="bob"), "never sent"),
        (lambda share: step("ring.add", share, share, layout=Layout("uint64", (71,))), "malformed"),
        (lambda share: step("ring.add", share, 10**6), "not yet computed"),
    ],
)
def test_an_instruction_that_is_added(extra, cause):
    program = product()
    refused(mutations.appended(program, alice=[extra(position_of(program, "alice", "random.draw"))]), cause)


def test_a_mask_that_is_passed_off_as_a_value_sent_in_the_clear():
    @pm.computation
    def job(x: pm.Argument(alice, pm.int64), y: pm.Argument(bob, pm.int64)):
        return pm.identity(x, placement=dave), pm.save("product", pm.mul(x, y, placement=rep), placement=rep)

    program = pm.compile(job, {"x": np.zeros(70, int), "y": np.zeros(70, int)})

    def change(host, each, emit):
        if each.kernel != "disclose":
            return None
        key = emit("random.key", (), Layout("uint8", (16,)))
        emit("send", [key], NOTHING, peer="bob")
        return emit("disclose", [emit("random.draw", [key], nonce=99, **VALUES._asdict())])

    receiving = [step("receive", layout=Layout("uint8", (16,)), peer="dave")]
    refused(mutations.appended(mutations.rewritten(program, change), bob=receiving), "dave gives `disclose` a share")


def test_an_output_of_a_share_in_place_of_the_result():
    program = product(receiver=alice)
    share = position_of(program, "alice", "random.draw")

    def change(host, each, emit):
        if each.kernel == "output":
            return emit("output", [emit("view", [share], dtype="int64")], **each.attributes)
        return None

    refused(mutations.rewritten(program, change), "alice gives `output` a share")


def test_a_comparison_that_tells_whether_two_secrets_are_equal():
    program = product()
    ends = {host: len(program.graphs[host].instructions) for host in ("alice", "bob")}
    digests = {host: [step("check.digest", position_of(program, host, "argument"), layout=DIGEST)] for host in ends}
    leaky = forwarding(mutations.appended(program, **digests), "alice", ends["alice"], "bob")
    same = step("check.same", ends["bob"], ends["bob"], ends["bob"] + 1, layout=DIGEST, sender="alice")
    refused(mutations.appended(leaky, bob=[same]), "not copies of one")


def test_a_key_that_is_used_as_data():
    program = product()
    key = position_of(program, "alice", "random.key")
    added = step("ring.add", key, key, layout=Layout("uint8", (16,)))
    refused(mutations.appended(program, alice=[added]), "alice gives a key to `ring.add`")


def test_shares_that_are_saved_without_new_randomness(monkeypatch):
    monkeypatch.setattr(storing, "rerandomised", lambda x: x.replicated)
    program = compiled(lambda x, y: pm.save("kept", x), pm.int64, (bob, bob))
    refused(program, "Whoever reads the files of bob may learn of the argument 'x' of bob")


def test_a_boolean_mask_is_refused_when_it_is_traced_and_when_it_is_drawn():
    with pytest.raises(pm.TraceError, match="gives integers or fixed-point numbers, not bool"):
        compiled(lambda x, y: primitives.digit(x, 0, 1, pm.bool_), pm.int64)

    def boolean_mask(host, each, emit):
        if each.kernel == "random.draw":
            flags = emit(each.kernel, each.inputs, Layout("bool", (70,)), **each.attributes | {"dtype": "bool"})
            octets = emit("view", [flags], Layout("uint8", (70,)), dtype="uint8")
            return emit("ring.resize", [octets], dtype="uint64", signed=False)
        return None

    refused(mutations.rewritten(product(), boolean_mask), "`random.draw.* is malformed")


def test_a_program_file_is_verified_when_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "mask", lambda circuit, group, layout: circuit.zeros(layout))
    product().save(tmp_path / "faulty.moose")
    with pytest.raises(pm.PrivacyError, match=r"faulty.moose: .* may learn of"):
        open_program(tmp_path / "faulty.moose")


def test_the_work_is_linear_in_the_number_of_steps_and_of_outside_hosts():
    def calls(count):
        @pm.computation
        def job():
            values = [pm.load("x", dtype=FIXED, shape=(2,), placement=pm.host_placement(f"h{n}")) for n in range(count)]
            with rep:
                return pm.identity(reduce(pm.mul, values), placement=client)

        program, profile = pm.compile(job), cProfile.Profile()
        profile.runcall(program.verify)
        return pstats.Stats(profile).total_calls

    assert calls(40) < 11 * calls(4)


def test_too_many_placements_are_refused_at_once():
    hosts = [pm.host_placement(f"host{number}") for number in range(21)]
    program = product()
    node = program.logical.nodes[-1]
    extra = [replace(node, placement=pm.replicated_placement(f"r{n}", hosts[n : n + 3])) for n in range(0, 21, 3)]
    refused(replace(program, logical=Graph((*program.logical.nodes, *extra))), f"{proof.MOST_COALITIONS:,} sets")
