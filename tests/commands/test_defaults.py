"""Under default settings, a result is right on inputs that it was not given. The reference is plain ONNX Runtime."""

import numpy as np
import pytest
from support import graph, in_plain_runtime, plain_session

import qdqsel

f32 = np.float32
MLP = "a = Gemm(x, w1)  b = Relu(a)  c = Gemm(b, w2)"
HISTORY = """(float[1, 1, 16] q, float[1, 8, 16] keys, float[1, 1, 8] mask) => (float[1, 1, 16] y) {{
    t = Transpose<perm = [0, 2, 1]>(keys)  s = MatMul(q, t)  {}  p = Softmax(z)  y = MatMul(p, keys)}}"""


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: f32(rng.normal(size=shape))


@pytest.fixture
def answers(tmp_path):
    """The model's first output on new inputs, and on the emulator that of what a command makes of it."""

    def both(command, model, data, new, **options):
        getattr(qdqsel, command)(model, tmp_path / "o.onnx", data=data, **options)
        session, partitions = in_plain_runtime(tmp_path / "o.onnx")
        assert partitions == 1
        return (np.array([each.run(None, feed)[0] for feed in new]) for each in (plain_session(model), session))

    return both


def decibels(truth, got):
    return 20 * np.log10(np.linalg.norm(truth) / max(np.linalg.norm(truth - got), 1e-30))


def rows(normal, count, width=16):
    return [{"x": normal(1, width)} for _ in range(count)]


@pytest.mark.parametrize(
    ("command", "spread", "mean"),
    [
        ("quantize", [4000, 0.01], [20000, 0.05]),
        ("quantize", [1e5, 0.01], [5e5, 0.05]),
        ("optimize", [1, 1], [1013, 1013]),
        ("lower", [0.05, 0.05], [1013, 1013]),
    ],
)
def test_each_column_keeps_its_variation(normal, answers, command, spread, mean):
    text = f"(float[1, 16] x) => (float[1, 2] y) {{{MLP}  d = Mul(c, spread)  y = Add(d, mean)}}"
    model = graph(text, w1=normal(16, 64) / 4, w2=normal(64, 2) / 8, spread=f32(spread), mean=f32(mean))
    truth, got = answers(command, model, rows(normal, 60), rows(normal, 40))
    assert decibels(*((each - truth.mean(0))[..., 1] for each in (truth, got))) > 20


def test_tiny_probabilities_are_healthy_and_can_still_raise_an_alarm(normal, answers):
    model = graph(
        "(float[1, 16] x) => (float[1, 1] y) {l = Gemm(x, w, c)  y = Sigmoid(l)}",
        w=np.ones((16, 1), f32) / 2,
        c=f32([-15]),
    )
    truth, got = answers("quantize", model, rows(normal, 40), [*rows(normal, 3), {"x": np.full((1, 16), 2.5, f32)}])
    assert (truth[-1] > 0.9, abs(truth - got).max() < 0.01) == (True, True)


@pytest.mark.parametrize("exponent", [1.5, 6, 0.3])
def test_a_power_of_minus_zero(normal, answers, exponent):
    model = graph("(float[1, 4] x) => (float[1, 4] y) {y = Pow(x, e)}", e=f32(exponent))
    truth, got = answers("lower", model, [{"x": abs(normal(1, 4))} for _ in range(4)], [{"x": f32([[-0.0, 0, 1, 2]])}])
    assert decibels(truth, got) > 40


@pytest.mark.parametrize("sampled", [False, True])
def test_timestamps(normal, answers, sampled):
    text = "(int64[1, 4] ms) => (float[1, 4, 8] y) {h = Div(ms, hour)  r = Mod(h, day)  e = Gather(t, r)  y = Tanh(e)}"
    feeds = [{"ms": ms} for ms in np.random.default_rng(0).integers(1.7e12, 1.8e12, (8, 1, 4))]
    model = graph(text, hour=np.int64(3_600_000), day=np.int64(24), t=normal(24, 8))
    assert decibels(*answers("lower", model, feeds[:4] if sampled else None, feeds[4:])) > 40


@pytest.mark.parametrize("command", ["lower", "quantize"])
@pytest.mark.parametrize("as_flags", [True, False])
def test_an_empty_history(normal, answers, command, as_flags):
    def history(length):
        flags = f32(np.arange(8) < length)[None, None]
        return {"q": normal(1, 1, 16) / 2, "keys": normal(1, 8, 16), "mask": flags if as_flags else (1 - flags) * low}

    low = np.finfo(f32).min
    flags = graph(HISTORY.format("off = Sub(one, mask)  m = Mul(off, low)  z = Add(s, m)"), one=f32(1), low=low)
    model = flags if as_flags else graph(HISTORY.format("z = Add(s, mask)"))
    assert decibels(*answers(command, model, [history(1 + n % 8) for n in range(30)], [history(0)] * 2)) > 25


@pytest.mark.parametrize(
    "condition", ["flag = Identity(given)", "m = ReduceMax<keepdims = 0>(x)  flag = Less(m, five)"]
)
def test_a_branch_that_no_sample_takes(normal, answers, condition):
    text = f"""(float[1, 16] x, bool given) => (float[1, 16] y) {{{condition}
        v = If(flag) <then_branch = t () => (float[1, 16] p) {{p = Gemm(x, w)}},
                      else_branch = e () => (float[1, 16] q) {{q = Gemm(x, u)}}>  y = Gemm(v, w)}}"""
    model = graph(text, w=normal(16, 16) / 4, u=4 * normal(16, 16), five=f32(5))
    taken = [feed | {"given": np.array(True)} for feed in rows(normal, 30)]
    other = [{"x": f32([[5.1, *normal(15)]]), "given": np.array(False)} for _ in range(5)]
    assert decibels(*answers("quantize", model, taken, other)) > 25


def test_an_input_that_was_always_zero(normal, answers):
    text = "(float[1, 16] x, float[1, 16] h) => (float[1, 16] y) {a = Gemm(x, w)  b = Gemm(h, w)  y = Add(a, b)}"
    zeros = [feed | {"h": 0 * feed["x"]} for feed in rows(normal, 30)]
    new = [feed | {"h": np.tanh(normal(1, 16))} for feed in rows(normal, 5)]
    assert decibels(*answers("quantize", graph(text, w=normal(16, 16) / 4), zeros, new)) > 30


@pytest.mark.parametrize("command", ["lower", "quantize"])
def test_a_log_spectrum_of_silence(normal, tmp_path, command):
    text = """(float[1, 64] x) => (float[1, 8] y) {s = Gemm(x, w)  p = Mul(s, s)  m = Gemm(p, bands)  f = Max(m, least)
        y = Log(f)}"""
    model = graph(text, w=normal(64, 32) / 8, bands=abs(normal(32, 8)), least=f32(1e-10))
    getattr(qdqsel, command)(model, tmp_path / "o.onnx", data=rows(normal, 30, 64))
    silence = {"x": np.zeros((1, 64), f32)}
    assert abs(in_plain_runtime(tmp_path / "o.onnx")[0].run(None, silence)[0] - np.log(1e-10)).max() < 2


def listener(normal, reading):
    """A log spectrum whose bins lie up to 140 dB apart, and a far larger network on what `reading` makes of it."""
    text = f"""(float[8, 16] x) => (float[8, 4] y) {{s = MatMul(x, bins)  p = Mul(s, s)  f = Add(p, tiny)  l = Log(f)
        {reading}  a = MatMul(r, w1)  b = Relu(a)  y = MatMul(b, w2)}}"""
    bins, weights = normal(16, 16) * f32(np.logspace(0, -7, 16)), {"w1": normal(16, 256) / 40, "w2": normal(256, 4)}
    return graph(text, bins=bins, tiny=f32(1e-16), least=f32(-9), **weights)


@pytest.mark.parametrize("command", ["lower", "optimize"])
def test_a_spectrum_whose_quiet_bins_matter_stays_on_the_cpu(normal, answers, command):
    seen, new = ([{"x": normal(8, 16)} for _ in range(count)] for count in (16, 4))
    assert decibels(*answers(command, listener(normal, "r = Neg(l)"), seen, new)) > 30


def test_a_spectrum_whose_quiet_bins_are_cut_off_runs_in_fp16(normal, tmp_path):
    data = [{"x": normal(8, 16)} for _ in range(16)]
    result = qdqsel.optimize(listener(normal, "r = Max(l, least)"), tmp_path / "o.onnx", data=data).result
    fp16 = next(row for row in result.candidates if row["name"] == "fp16")
    assert (result.cpu_nodes, fp16["snr_db"] > 30) == (0, True)


def test_a_long_tail_fits(normal, answers):
    model = graph(f"(float[1, 4] x) => (float[1, 4] c) {{{MLP}}}", w1=normal(4, 32) / 2, w2=normal(32, 4) / 6)
    amounts = [{"x": np.minimum(np.exp(3 + 1.5 * normal(1, 4)), 800)} for _ in range(100)]
    assert decibels(*answers("quantize", model, amounts, [{"x": f32([[5000, 10, 40, 3]])}])) > 30


def test_squares_that_only_just_fit_fp16_get_room_and_a_norm_keeps_its_epsilon(normal, answers):
    """The second sample is so quiet that the norm's epsilon decides its answer."""
    text = "(float[1, 8] x) => (float[1, 8] y) {s = Mul(x, x)  y = LayerNormalization<epsilon = 400.0>(s, g)}"
    data = [{"x": (80 * normal(1, 8)).clip(-230, 230)} for _ in range(30)]
    new = [{"x": f32([[400, 300, 10, 0, 0, 0, 0, 0]])}, {"x": f32([[8, 4, 2, 1, 0, 0, 0, 0]])}]
    assert min(map(decibels, *answers("lower", graph(text, g=np.ones(8, f32)), data, new))) > 30


RUNNING_MEAN = """(float[1, 4] x, float[1, 4] sum, float[1, 1] n) => (float[1, 4] y, float[1, 4] sum2, float[1, 1] n2) {
    sum2 = Add(sum, x)  n2 = Add(n, one)  mean = Div(sum2, n2)  c = Sub(x, mean)  y = Tanh(c)}"""


def test_a_state_that_keeps_growing_stays_exact(normal, tmp_path):
    frames, state = [{"x": 2 + normal(1, 4)} for _ in range(60)], {"sum": "sum2", "n": "n2"}
    qdqsel.quantize(
        model := graph(RUNNING_MEAN, one=f32(1)), tmp_path / "o.onnx", data=frames, state=state, verify=False
    )
    late = frames[0] | {"sum": np.full((1, 4), 2e6, f32), "n": f32([[1e6]])}
    truth, got = (each.run(None, late) for each in (plain_session(model), in_plain_runtime(tmp_path / "o.onnx")[0]))
    assert (decibels(truth[0], got[0]) > 30, got[2].item()) == (True, 1e6 + 1)


def test_a_state_whose_growth_changes_no_answer_stays_on_the_htp(normal, tmp_path):
    text = "(float[1, 4] x, float[1, 4] c) => (float[1, 4] y, float[1, 4] c2) {c2 = Add(c, x)  t = Tanh(c2)  y = Mul(t, x)}"
    frames = [{"x": 1 + abs(normal(1, 4))} for _ in range(20)]
    report = qdqsel.lower(graph(text), tmp_path / "o.onnx", data=frames, state={"c": "c2"}, verify=False)
    assert report.summary["after"]["cpu"] == 0


def test_the_headline_figure_is_the_exams(normal, tmp_path):
    model = graph(f"(float[1, 16] x) => (float[1, 4] c) {{{MLP}}}", w1=normal(16, 64) / 4, w2=normal(64, 4) / 8)
    result = qdqsel.quantize(model, tmp_path / "o.onnx", data=rows(normal, 8), target_snr=40).result
    assert (result.snr_db, result.measured_on) == (result.accuracy[0]["snr_db"], "2 held-out samples, on the emulator")
