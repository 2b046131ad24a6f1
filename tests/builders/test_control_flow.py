import itertools

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_on_htp, codes, lowered, on_cpu, ops, parse, plan_of, typed, worst_error

import qdqsel
from qdqsel.sweeps.cases import PATCHED, Draw
from qdqsel.sweeps.small_models import Example, Fixed, from_text

X = np.float32([0.9, -0.4, 0.1])
HALVE = """y = Loop <body = b (int64 i, bool go, float[3] h) => (bool again, float[3] next) {
               next = Mul(h, half)  peak = ReduceMax <keepdims = 0> (next)  again = Greater(peak, small) }> ("", start, x)"""
HALVING = {"x": X, "half": Fixed(np.float32(0.5)), "small": Fixed(np.float32(0.2)), "start": Fixed(True)}


@st.composite
def programs(draw):
    """Nested If and Loop over one vector, in ONNX's text syntax."""
    numbers = itertools.count()

    def block(source, depth):
        n = next(numbers)
        kind = draw(st.sampled_from(["op", "if", "for", "while"] if depth else ["op"]))
        if kind == "op":
            op = draw(st.sampled_from([f"Tanh({source})", f"Mul({source}, half)", f"Sub(x, {source})"]))
            return f"t{n} = {op}  v{n} = Tanh(t{n})", f"v{n}"
        first, result = block(source if kind == "if" else f"h{n}", depth - 1)
        if kind == "if":
            second, other = block(source, depth - 1)
            branches = f"then_branch = a () => (float[3] {result}) {{ {first} }}, else_branch = b () => (float[3] {other}) {{ {second} }}"
            return f"v{n} = If <{branches}> ({draw(st.sampled_from(['p', 'q', 'yes']))})", f"v{n}"
        again = f"Identity(go{n})" if kind == "for" else f"Less(i{n}, limit)"
        body = (
            f"a (int64 i{n}, bool go{n}, float[3] h{n}) => (bool g{n}, float[3] {result}) {{ {first}  g{n} = {again} }}"
        )
        return f"v{n} = Loop <body = {body}> (three, {draw(st.sampled_from(['yes', 'p']))}, {source})", f"v{n}"

    text, result = block("x", 3)
    given = {"x": X, "p": np.array(True), "q": np.array(True), "limit": np.array(1)}
    fixed = {"half": Fixed(np.float32(0.5)), "yes": Fixed(True), "three": Fixed(3)}
    return from_text(f"{text}  y = Abs({result})", given | fixed)


@settings(max_examples=40)
@given(programs(), st.sampled_from(["float", "u16"]))
def test_random_nested_graphs_agree_on_the_cpu(example, kind):
    cases = itertools.product([True, False], [True, False], [0, 1, 5])
    feeds = [{"x": X, "p": np.array(p), "q": np.array(q), "limit": np.array(limit)} for p, q, limit in cases]
    model = typed(example._replace(feeds=feeds), kind).model
    result = lowered(model)
    assert not {"If", "Loop"} & set(ops(result.model))
    for got, expected in zip(on_cpu(result.model, feeds), on_cpu(model, feeds)):
        np.testing.assert_allclose(got["y"], expected["y"], atol=1e-3 if kind == "u16" else 1e-6)


@pytest.mark.parametrize("kind", ["u8", "u16"])
@pytest.mark.parametrize("op", ["If", "Loop", "Scan"])
def test_runs_in_integers_on_the_htp(op, kind):
    assert_on_htp(typed(PATCHED[op](Draw(0, 1)), kind), integer=True)


@pytest.mark.parametrize(("inner", "rescales"), [("s", 0), ("t", 2)])
def test_a_rescale_stands_where_encodings_differ_and_nowhere_else(inner, rescales):
    model = parse(
        f"""g (float[3] x) => (float[3] y) <float s = {{0.01}}, float t = {{0.02}}, uint8 z = {{128}}, int64 n = {{3}}, bool yes = {{1}}> {{
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
            r = Loop <body = b (int64 i, bool go, float[3] h) => (bool again, float[3] next) {{ again = Identity(go)
                hq = QuantizeLinear(h, {inner}, z)  hd = DequantizeLinear(hq, {inner}, z)  a = Tanh(hd)
                aq = QuantizeLinear(a, {inner}, z)  next = DequantizeLinear(aq, {inner}, z) }}> (n, yes, d)
            rq = QuantizeLinear(r, s, z)  y = DequantizeLinear(rq, s, z) }}"""
    )
    assert ops(lowered(model).model).count("Mul") == rescales


def test_a_rescale_into_a_narrower_encoding_still_saturates():
    model = parse(
        """g (float[4,8] x) => (float[4,16] y) <float s = {0.0001}, float t = {0.00002}, uint16 z = {32768}> {
            a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  c = QuantizeLinear(b, t, z)  d = DequantizeLinear(c, t, z)
            e = Concat <axis = 1> (d, b)  f = QuantizeLinear(e, s, z)  y = DequantizeLinear(f, s, z) }"""
    )
    result = assert_on_htp(Example(model, []), integer=True)
    assert ops(result.model) == ["Max", "Min", "Max", "Min", "Concat"]  # for the rescale, and for that input alone


def test_masking_a_u8_loop_adds_no_rounding():
    example = typed(from_text(HALVE.replace('("", start', "(six, start"), HALVING | {"six": Fixed(6)}), "u8")
    feeds = [{"x": x} for x in Draw(0, 1)(16, 3, low=-0.4, high=0.9)]
    assert worst_error(on_cpu(lowered(example.model).model, feeds), on_cpu(example.model, feeds)) == 0


def test_a_trip_count_known_only_after_folding_is_exact():
    model, feeds = from_text(
        """count, y, rows = Loop <body = b (int64 i, bool go, int64 k, float[3] h) => (bool again, int64 more, float[3] next, float[3] row) {
               more = Add(k, one)  again = Less(more, four)  next = Tanh(h)  row = Abs(h) }> (huge, yes, zero, x)""",
        {"x": X, "one": Fixed(1), "four": Fixed(4), "zero": Fixed(0), "huge": Fixed(2**63 - 1), "yes": Fixed(True)},
        ["y", "rows"],
    )
    result = lowered(model)
    assert ops(result.model).count("Tanh") == 4
    assert "Where" not in ops(result.model)
    assert worst_error(on_cpu(result.model, feeds), on_cpu(model, feeds)) == 0


def test_an_unbounded_loop_needs_max_trips_and_the_session_raises_when_they_run_out():
    model, feeds = from_text(HALVE, HALVING)
    row = plan_of(model, "Loop")
    assert row.plan == "cpu"
    assert any("--max-trips" in reason.remedy for reason in row.reasons)
    session = qdqsel.InferenceSession(model, max_trips=4)
    assert [output.name for output in session.get_outputs()] == ["y", "qdqsel_trip_limit_hit"]
    np.testing.assert_allclose(session.run(["y"], feeds[0]), [X / 8], atol=1e-3)
    with pytest.raises(qdqsel.QdqselError, match="cut short"):
        session.run(["y"], {"x": 100 * X})
    with pytest.raises(qdqsel.GateError, match="Raise --max-trips"):
        lowered(model, verify=True, max_trips=2, data=feeds)


def test_a_loop_in_an_untaken_branch_raises_no_alarm():
    inner = HALVE.replace("y = ", "z = ", 1)
    text = f"y = If <then_branch = a () => (float[3] z) {{ {inner} }}, else_branch = e () => (float[3] w) {{ w = Abs(x) }}> (p)"
    model = lowered(from_text(text, HALVING | {"p": np.array(True)}).model, max_trips=2).model
    results = on_cpu(model, [{"x": 100 * X, "p": np.array(taken)} for taken in (True, False)])
    assert [bool(result["qdqsel_trip_limit_hit"]) for result in results] == [True, False]


def test_the_untaken_branch_never_fails_the_run_or_reaches_the_result():
    model, _ = from_text(
        """y, n, b = If <then_branch = a () => (float root, int64 ratio, bool t) {
                             picked = Gather(x, i)  root = Sqrt(picked)  ratio = Div(i, d)  t = Less(i, d) },
                         else_branch = e () => (float least, int64 same, bool f) {
                             least = ReduceMin <keepdims = 0> (x)  same = Abs(i)  f = Identity(p) }> (p)""",
        {"x": X, "i": np.array(0), "d": np.array(1), "p": np.array(True)},
        ["y", "n", "b"],
    )
    feeds = [
        {"x": x, "i": np.array(i), "d": np.array(d), "p": np.array(p)}
        for x, i, d, p in [(-abs(X), 9, 0, False), (X, 2, 3, True)]
    ]
    assert worst_error(on_cpu(lowered(model).model, feeds), on_cpu(model, feeds)) == 0


def test_scan_with_every_axis_and_direction():
    for axis, backwards, out_axis, prepend in itertools.product((0, -1), (0, 1), (0, 1), (0, 1)):
        model, feeds = from_text(
            f"""last, y = Scan <num_scan_inputs = 1, scan_input_axes = [{axis}], scan_input_directions = [{backwards}],
                    scan_output_axes = [{out_axis}], scan_output_directions = [{prepend}],
                    body = a (float[3] h, float[3] row) => (float[3] next, float[3] seen) {{
                    next = Sub(row, h)  seen = Tanh(next) }}> (start, x)""",
            {"x": Draw(0, 1)(3, 3), "start": X},
            ["last", "y"],
        )
        assert worst_error(on_cpu(lowered(model).model, feeds), on_cpu(model, feeds)) == 0


@pytest.mark.parametrize(
    ("then", "code"),
    [
        ("z = Concat <axis = 0> (t, t)", "shapes-differ"),
        ("z = RandomUniformLike(t)", "impure-body"),
        ("s = SequenceConstruct(t)  z = ConcatFromSequence <axis = 0> (s)", "sequence-type"),
    ],
)
def test_what_cannot_be_flattened_stays_and_its_body_is_still_lowered(then, code):
    text = f"y = If <then_branch = a () => (float[?] z) {{ t = Softsign(x)  {then} }}, else_branch = e () => (float[?] w) {{ w = Abs(x) }}> (p)"
    result = lowered(from_text(text, {"x": X, "p": np.array(True)}).model)
    assert code in codes(result.report)
    assert "If" in ops(result.model)
    assert "Softsign" not in ops(result.model)


def test_a_data_dependent_length_and_the_node_budget_are_refused():
    text = (
        HALVE.replace("y = ", "y, rows = ", 1)
        .replace("float[3] next)", "float[3] next, float[3] row)")
        .replace("next = ", "row = Abs(h)  next = ")
    )
    assert "data-dependent-length" in codes(lowered(from_text(text, HALVING, ["rows"]).model, max_trips=3).report)
    assert "node-budget" in codes(lowered(from_text(HALVE, HALVING).model, max_trips=10**6).report)


def test_a_frozen_condition_leaves_one_branch():
    result = lowered(PATCHED["If"](Draw(0, 1)).model, freeze={"flag": False})
    assert ops(result.model) == ["Abs"]
    assert [value.name for value in result.model.graph.inputs] == ["x"]


def test_trips_share_their_weights():
    graph = lowered(typed(PATCHED["Loop"](Draw(0, 4)), "u8").model).model.graph
    assert sum(value.shape == ir.Shape([32, 32]) for value in graph.initializers.values()) == 1


@pytest.mark.parametrize("count", [0, 1, 2, 4])
def test_a_run_time_trip_count_ends_the_loop_on_time(count):
    text = """y = Loop <body = b (int64 i, bool go, float[3] h) => (bool again, float[3] next) {
                  again = Identity(go)  next = Add(h, x) }> (n, yes, x)"""
    model, feeds = from_text(text, {"x": X, "n": np.array(count), "yes": Fixed(True)})
    (got,) = on_cpu(lowered(model, max_trips=4).model, feeds)
    np.testing.assert_allclose(got["y"], X * (count + 1), rtol=1e-6)
    assert not got["qdqsel_trip_limit_hit"]


def test_quantize_takes_a_loop_that_max_trips_bounds(tmp_path):
    model = parse("""g (float[4] x) => (float[4] y) <bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[4] v) => (bool more, float[4] w) <float half = {0.5}, float one = {1}> {
            w = Mul(v, half)  top = ReduceMax<keepdims = 0>(w)  more = Greater(top, one) }> }""")
    feeds = [{"x": np.float32([1, 2, 3, 6]) * 2**n} for n in (0, 1, 2, 1, 0, 2)]
    assert qdqsel.quantize(model, tmp_path / "out.onnx", data=feeds, max_trips=6).result["snr_db"] > 40
