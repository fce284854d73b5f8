"""A rank that miscalculates is caught and undone, and a healthy run is left alone."""

import itertools
import os
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_loop import MyModel, fill, loss_of
from support import BLOCKING, DISK_ONLY, NO_REWIND, THREE, UNITS, field, inject

import ft
from ft import harness
from ft.guard.recompute import auditors, outvoted
from ft.parallel.sharding import local_rows
from ft.parallel.tensor_hash import TensorHash, as_integers
from ft.session.step_gate import StepGate

job = pytest.mark.job


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("ab")), min_size=1, max_size=12))
def test_ranks_are_paired_within_a_stack_and_across_nodes(ranks):
    nodes, stacks = zip(*ranks, strict=True)
    chosen = auditors(nodes, stacks)
    assert sorted(chosen) == list(range(len(ranks)))
    for stack in set(stacks):
        alike = [rank for rank in range(len(ranks)) if stacks[rank] == stack]
        assert sorted(chosen[rank] for rank in alike) == alike
        assert all(chosen[rank] != rank for rank in alike) or len(alike) == 1
        largest_node = max(ranks.count((node, stack)) for node in nodes)
        on_own_node = sum(nodes[chosen[rank]] == nodes[rank] for rank in alike)
        assert on_own_node == max(2 * largest_node - len(alike), 0)  # no pairing has fewer


@pytest.mark.parametrize(
    ("others", "culprit"), [("a", 5), ("b", 2), ("c", None), ("ab", None), ("abb", 2)]
)
def test_only_a_majority_names_a_culprit(others, culprit):
    assert outvoted({2: "a", 5: "b"}, list(others)) == culprit


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.sampled_from([(7,), (3, 5), (2, 3, 2)]),
    st.lists(st.integers(0, 6), min_size=1, max_size=3, unique=True),
    st.integers(0, 63),
)
def test_the_hash_shows_a_bit_that_has_flipped_in_up_to_three_values(dtype, shape, places, bit):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(bit)).to(dtype)
    flipped = tensor.clone()
    assert TensorHash([flipped]).hexdigest() == TensorHash([tensor]).hexdigest()
    bits = as_integers(flipped).view(-1)
    bits[places] ^= torch.ones_like(bits[0]) << bit % (8 * dtype.itemsize)
    assert TensorHash([flipped]).hexdigest() != TensorHash([tensor]).hexdigest()


def flip_lowest_bit(tensor):
    as_integers(tensor).view(-1)[0] ^= 1


def loop(session, fault=None, culprit=0):
    """From step 5 on, the rank `culprit` has a fault. It lasts until the workers restart."""
    with torch.device("meta"):
        model = MyModel()
    session.shard(model, model.layers, init=fill)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    counters = {"seen": 0}
    session.restore({"model": model, "optim": optimizer, "counters": counters})
    is_faulty = session.group.rank == culprit and session.run.generation == 1

    def has(kind):
        return fault == kind and is_faulty and step.number >= 5

    def corrupt_gradient(layer, _inputs):
        if has("gradient"):  # one value is out by one unit in the last place

            def hook(gradient):
                handle.remove()
                wrong = gradient.clone()
                flip_lowest_bit(wrong.view(-1)[next(places) :])
                return wrong

            handle = layer.weight.register_hook(hook)

    def evaluate(_):
        if has("evaluation"):
            flip_lowest_bit(local_rows(optimizer.param_groups[0]["params"][0]))
        return loss_of(model)

    places = itertools.cycle(range(31))
    model.layers[1].register_forward_pre_hook(corrupt_gradient)
    for step in session.steps(8):
        if has("moment"):
            flip_lowest_bit(local_rows(optimizer.state[model.layers[0].bias]["exp_avg_sq"]))
        unread = list(range(5))
        for _ in step.micro_batches(5):
            if fault == "pop":
                unread.pop()
            if fault == "count":
                counters["seen"] += 1
            step.backward(loss_of(model) * (1 + os.urandom(1)[0] if fault == "random" else 1))
        step.synchronize()
        optimizer.step()
        if has("sign") and step.number == 7:  # this is finite, so it reaches a snapshot
            local_rows(optimizer.state[model.layers[0].bias]["exp_avg_sq"]).neg_()
        if step.number == 8:
            session.evaluate(1, evaluate)
        step.log()
        session.checkpoint()
    return session.finish()


@pytest.fixture
def calm(run_loop):
    return run_loop(loop, ranks=1, name="calm", audit=ft.AuditConfig(0)).run


@job
@pytest.mark.parametrize(
    ("fault", "ranks", "every", "found_at", "named"),
    [
        ("gradient", 3, 3, 6, 1),
        ("gradient", 2, 3, 6, None),
        ("gradient", 1, 100, 8, None),
        ("moment", 2, 1, 5, 1),
        ("evaluation", 1, 100, 8, None),
    ],
)
def test_one_wrong_bit_is_caught_and_undone(run_loop, calm, fault, ranks, every, found_at, named):
    train = partial(loop, fault=fault, culprit=min(ranks - 1, 1))
    once = ft.LaunchConfig(nproc=ranks, max_restarts=0)  # going back is not one of the restarts
    outcome = run_loop(train, launch=once, audit=ft.AuditConfig(every))
    (finding,) = outcome.run.events("corruption")
    assert (finding["step"], finding.get("rank")) == (found_at, named)
    assert f"silent corruption at step {found_at}" in outcome.output
    assert len(outcome.run.events("start")) == 2
    assert harness.first_difference(calm.path, outcome.run.path) is None


@job
@pytest.mark.parametrize("reduce", ["ordered", "native"])
def test_the_sdc_fault_is_undone_from_a_checkpoint_that_retention_kept(run, ftgpt, reduce):
    settings = [*DISK_ONLY, NO_REWIND, f"parallel.reduce={reduce}", "parallel.zero=2"]
    settings += ["checkpoint.every=2", "checkpoint.keep=1", "eval.every=0", THREE, UNITS]
    unaudited = run(*settings, "audit.every=0", name="calm").run
    hurt = run(*settings, "audit.every=5", inject(("sdc", 2, 6))).run
    assert [(row["step"], row["rank"]) for row in hurt.events("corruption")] == [(10, 2)]
    assert field(hurt, "restore") == [4]
    assert field(hurt, "audit") == [5, 5, 10, 12]
    assert harness.first_difference(unaudited.path, hurt.path) is None
    report = ftgpt("report", hurt.path)
    assert "1 corruption; 4 audits passed, the last at step 12" in report
    assert "every step from 1 to 12 matched" in ftgpt("replay", hurt.path, "--nproc=3")


@job
def test_a_kill_between_a_finding_and_its_decision_does_not_lose_the_finding(run, reference):
    faults = inject(("sdc", 1, 6), ("kill", 0, 8, "audit"))
    run("launch.nproc=2", "launch.max_restarts=0", "audit.every=4", BLOCKING, faults, status=1)
    hurt = run("launch.nproc=2", "audit.every=0").run  # even with no more audits
    assert field(hurt, "corruption") == [8]
    assert field(hurt, "decision", "failed") == [8]
    assert harness.first_difference(reference, hurt.path) is None


@job
def test_a_run_that_is_cut_short_says_which_steps_had_no_audit(run):
    settings = ["launch.nproc=1", "launch.max_restarts=0", "audit.every=4", BLOCKING]
    run(*settings, inject(("kill", 0, 7)), status=1)
    assert "the steps after 3 have had no audit" in run(*settings, "train.steps=6").output


@job
def test_a_node_with_another_type_of_device_is_refused(nodes, run, monkeypatch):
    (first,) = nodes("a", "launch.nnodes=2")
    first.wait_for("launch")
    monkeypatch.setattr("ft.session.provenance.device_type", lambda run: "cuda")
    refusal = run("launch.nnodes=2", "launch.addr=127.0.0.1", status=2).output
    assert "train.device is cpu here, and cuda on the nodes" in refusal


@job
def test_a_spare_replaces_a_node_that_miscalculates(nodes, reference, tmp_path):
    run = ft.RunDir(tmp_path / "run")
    gate = StepGate(until=5)
    gate.write(run)
    settings = ["launch.nnodes=3", "launch.max_node_failures=1", "audit.every=4"]
    jobs = nodes("abc", *settings)
    jobs[0].wait_for("held")
    jobs += nodes("d", *settings)
    jobs[0].wait_until(lambda: "spare" in field(run, "waiting", "reason"), "the spare")
    gate.faults = [{"kind": "sdc", "step": 6, "rank": 1}]
    gate.until = 12
    gate.write(run)
    for launcher in jobs:
        assert launcher.wait() == 0, launcher.output()

    first, second = ([w["node"] for w in workers] for workers in field(run, "start", "workers"))
    assert field(run, "corruption", "node") == [first[1]]
    assert set(second) == {first[0], first[2], "d"}
    assert harness.first_difference(reference, run.path) is None


@job
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="no SIMD")
def test_a_node_with_other_kernels_gets_a_warning_and_no_blame(nodes):
    settings = ["launch.nnodes=2", "audit.every=1", "train.steps=3"]
    (first,) = nodes("a", *settings)
    first.wait_for("launch")
    (second,) = nodes("b", *settings, env=os.environ | {"ATEN_CPU_CAPABILITY": "default"})
    for launcher in first, second:
        assert launcher.wait() == 0, launcher.output()
        assert "on b, device was" in launcher.output()
    assert field(first.run, "stack_changed", "nodes") == [["b"]]
    assert field(first.run, "audit") == [1, 2, 3]


@job
@pytest.mark.parametrize(("ranks", "starts"), [(1, 2), (2, 1)])
def test_a_model_that_is_not_deterministic_is_stopped_with_the_cause(run_loop, ranks, starts):
    """A single rank may also be a faulty one, so new workers try once more."""
    train = partial(loop, fault="random")
    spike = ft.SpikeConfig(enabled=False)
    outcome = run_loop(train, ranks, spike=spike, status=2)
    assert "gets another loss each time" in outcome.output
    assert len(outcome.run.events("start")) == starts
    run_loop(train, ranks=1, spike=spike, audit=ft.AuditConfig(0))  # the advice


@job
@pytest.mark.parametrize("side_effect", ["pop", "count"])
def test_a_side_effect_stops_a_loop_or_unless_strict_gets_a_warning(run_loop, calm, side_effect):
    train = partial(loop, fault=side_effect)
    stopped = run_loop(train, ranks=1, name="strict", status=2)
    assert "must have no side effects" in stopped.output
    assert len(stopped.run.events("start")) == 1

    lenient = ft.AuditConfig(strict=False, rehearse=False)
    outcome = run_loop(train, launch=ft.LaunchConfig(nproc=1), audit=lenient)
    assert "side effects" in outcome.output
    assert "could not pass its audits, so they are off" in outcome.output
    assert field(outcome.run, "finish", "digest") == field(calm, "finish", "digest")


@job
def test_a_triage_that_blames_hardware_goes_back_to_the_last_clean_audit(run, reference):
    faults = "inject=[{kind: sdc, step: 6, steps: 2}, {kind: nan, step: 9}]"
    settings = ["launch.nproc=1", "audit.every=5", "spike.rewind=2", "checkpoint.every=1", BLOCKING]
    hurt = run(*settings, faults).run
    assert field(hurt, "restore")[:2] == [7, 4]
    assert harness.first_difference(reference, hurt.path) is None


@job
@pytest.mark.parametrize("every", [0, 1])
def test_no_tier_gets_a_value_that_is_not_finite(run_loop, calm, every):
    outcome = run_loop(partial(loop, fault="sign"), audit=ft.AuditConfig(every))
    (failure,) = outcome.run.events("failure")
    assert "model.layers.0.bias is not finite after step 8" in failure["cause"]
    assert harness.first_difference(calm.path, outcome.run.path) is None
