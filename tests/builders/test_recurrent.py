import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_on_htp, codes, lowered, on_cpu, on_htp, ops, plan_of, typed, worst_error

from qdqsel.sweeps.cases import Draw, recurrent
from qdqsel.sweeps.small_models import Fixed, single_op

ACTIVATIONS = {
    "RNN": [["Relu"], ["LeakyRelu"], ["Softsign"]],
    "GRU": [["HardSigmoid", "Tanh"], ["sigmoid", "softsign"], ["Sigmoid", "Elu"]],
    "LSTM": [["Sigmoid", "Tanh", "Tanh"], ["hardsigmoid", "tanh", "softsign"]],
}


def cell(op, *, steps=4, bias=True, state=True, lengths=None, peepholes=False, outputs=None, **attributes):
    d, batch, hidden = Draw(0, 1), 3, 4
    sides, rows = 1 + (attributes.get("direction") == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    order = (lambda a, b, c: (b, a, c)) if attributes.get("layout") else (lambda *shape: shape)
    states = [d(*order(sides, batch, hidden), low=-1, high=1) if state else None for _ in range(1 + (op == "LSTM"))]
    inputs = [d(*order(steps, batch, 5)), d.weight(sides, rows, 5, reach=0.5), d.weight(sides, rows, hidden, reach=0.5)]
    inputs += [d.weight(sides, 2 * rows, reach=0.5) if bias else None, lengths, *states]
    inputs += [d.weight(sides, 3 * hidden)] if peepholes and op == "LSTM" else []
    return single_op(op, *inputs, outputs=(outputs or [True] * 3)[: 1 + len(states)], hidden_size=hidden, **attributes)


@st.composite
def cells(draw):
    op, direction = (
        draw(st.sampled_from(sorted(ACTIVATIONS))),
        draw(st.sampled_from(["forward", "reverse", "bidirectional"])),
    )
    form = {name: draw(st.booleans()) for name in ("bias", "state", "peepholes")}
    form |= {"direction": direction, "layout": draw(st.integers(0, 1)), "clip": draw(st.sampled_from([None, 0.7]))}
    form["outputs"] = draw(st.sampled_from([None, [True, False, False], [False, True, False]]))
    form["lengths"] = draw(st.sampled_from([None, Fixed(np.int32([4, 1, 3])), np.int32([2, 4, 0])]))
    if names := draw(st.sampled_from([None, *ACTIVATIONS[op]])):
        form["activations"] = names * (1 + (direction == "bidirectional"))
    form |= {
        "GRU": {"linear_before_reset": draw(st.integers(0, 1))},
        "LSTM": {"input_forget": draw(st.integers(0, 1))},
    }.get(op, {})
    return cell(op, **form)


@settings(max_examples=60)
@given(cells())
def test_unrolling_keeps_the_meaning_of_every_form(example):
    quantized = typed(example, "u16")
    result = lowered(quantized.model)
    assert not {"GRU", "LSTM", "RNN"} & set(ops(result.model))
    assert result.report.summary["after"]["float"] == 0
    assert worst_error(on_cpu(result.model, example.feeds), on_cpu(quantized.model, example.feeds)) < 0.003


@pytest.mark.parametrize("kind", ["u8", "u16"])
@pytest.mark.parametrize(
    ("op", "form"),
    [
        ("GRU", {"direction": "bidirectional", "lengths": np.int32([4, 1, 3])}),
        ("GRU", {"linear_before_reset": 1, "layout": 1, "clip": 0.8, "bias": False, "state": False}),
        ("LSTM", {"peepholes": True, "direction": "reverse"}),
        ("RNN", {"activations": ["Relu"]}),
    ],
)
def test_runs_in_integers_on_the_htp(op, form, kind):
    assert_on_htp(typed(cell(op, **form), kind), integer=True)


def test_the_stock_kernel_is_wrong_and_the_pinned_one_is_not():
    model, feeds = typed(recurrent("GRU", Draw(1, 1), linear_before_reset=1), "u16")
    expected = on_cpu(model, feeds)
    assert worst_error(on_htp(model, feeds).outputs, expected) > 0.02
    assert plan_of(model, "GRU").silently_wrong
    outcome = on_htp(lowered(model, policy="conservative").model, feeds)
    assert outcome.in_integer["Gru"]
    assert worst_error(outcome.outputs, expected) < 0.004


@pytest.mark.parametrize(
    ("form", "plan"),
    [
        ({"linear_before_reset": 1}, "native"),
        ({}, "degraded"),
        ({"linear_before_reset": 1, "direction": "reverse"}, "degraded"),
        ({"linear_before_reset": 1, "outputs": [False, True]}, "degraded"),
        ({"linear_before_reset": 1, "layout": 1}, "cpu"),
        ({"linear_before_reset": 1, "clip": 1.0}, "cpu"),
        ({"activations": ["HardSigmoid", "Tanh"]}, "cpu"),
        ({"lengths": Fixed(np.int32([4, 2, 1]))}, "cpu"),
    ],
)
def test_conservative_is_the_rule_proven_on_silicon(form, plan):
    result = lowered(typed(cell("GRU", **form), "u8").model, verify=True, policy="conservative")
    (row,) = (row for row in result.report.groups if row.op == "GRU")
    assert (row.plan, bool(row.reasons)) == (plan, True)
    outcome = result.verdict.outcome
    assert {"native": outcome.in_integer["Gru"], "degraded": outcome.in_float["Gru"], "cpu": outcome.on_cpu["GRU"]}[
        plan
    ]


def test_past_the_node_budget_the_next_path_that_fits_the_tolerance_is_taken():
    model = typed(cell("GRU", linear_before_reset=1), "u8").model
    row = plan_of(model, "GRU", node_budget=10)
    assert row.plan == "degraded"
    assert {"node-budget", "over-tolerance"} <= {reason.code for reason in row.reasons}
    assert plan_of(model, "GRU", node_budget=10, tolerance="3%").plan == "native"
    assert plan_of(model, "GRU", policy="float").plan == "degraded"


def test_an_assumed_range_is_reported_until_data_replaces_it():
    model, feeds = typed(cell("LSTM", steps=40), "u16")
    assert "assumed-range" in codes(lowered(model).report)
    assert "assumed-range" not in codes(lowered(model, data=feeds).report)


def test_steps_share_their_weights():
    def stored(steps):
        graph = lowered(typed(cell("GRU", steps=steps), "u8").model).model.graph
        return sum(value.const_value.size for value in graph.initializers.values() if len(value.shape) == 2)

    assert stored(12) == stored(3)


@pytest.mark.parametrize("policy", ["auto", "conservative", "float"])
@pytest.mark.parametrize("form", [{"linear_before_reset": 1}, {"layout": 1}])
def test_lowering_twice_changes_nothing_more(policy, form):
    once = ir.to_proto(lowered(typed(cell("GRU", **form), "u8").model, policy=policy).model)
    assert ir.to_proto(lowered(once, policy=policy).model) == once
