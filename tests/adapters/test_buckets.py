"""Inputs of varying length. The reference is ONNX Runtime's CPU provider on the unpadded input."""

import dataclasses
import json
import operator
import shutil
from contextlib import nullcontext

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ESTIMATES, ROOT, cli, in_plain_runtime, on_cpu, plain_session, with_weights, zero_points

import qdqsel
from qdqsel.adapters import padding
from qdqsel.adapters.buckets import Axis, Buckets, Crop, Staircase
from qdqsel.adapters.lengths import Lengths
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime.comparator import snr_db
from qdqsel.runtime.cpu import run_on_cpu

EMBEDDER = """
g (int64[batch, seq] ids, int64[batch, seq] mask) => (float[batch, seq, 64] tokens, float[batch, 64] pooled)
<float one = {1}, float low = {-10000}, int64[1] a1 = {1}, int64[1] a2 = {2}> {
    e = Gather(table, ids)  q = MatMul(e, wq)  k = Transpose<perm = [0, 2, 1]>(e)  s = MatMul(q, k)
    m = Cast<to = 1>(mask)  hidden = Sub(one, m)  level = Mul(hidden, low)  row = Unsqueeze(level, a1)
    masked = Add(s, row)  p = Softmax(masked)  mixed = MatMul(p, e)  tokens = MatMul(mixed, wo)
    column = Unsqueeze(m, a2)  kept = Mul(tokens, column)  pooled = ReduceSum<keepdims = 0>(kept, a1)
}"""


def embedder():
    return with_weights(EMBEDDER, table=(500, 64), wq=(64, 64), wo=(64, 64))


def sentences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [{"ids": rng.integers(1, 500, (1, n)), "mask": np.ones((1, n), np.int64)} for n in lengths]


def assert_answers(session, model, feeds, least_db=30):
    plain = plain_session(model)
    for feed in feeds:
        for got, expected in zip(session.run(None, feed), plain.run(None, feed), strict=True):
            assert snr_db(expected, got) >= least_db  # which also needs equal shapes


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets") / "embedder"
    data = sentences([*range(1, 17)] * 2)
    return folder, qdqsel.quantize(embedder(), folder, data=data, bucket={"ids:1": [4, 8, 16]}, target_snr=33)


def test_every_length_gets_the_unpadded_answer_from_the_smallest_bucket(quantized):
    folder, report = quantized
    assert [(row["model"], row["partitions"], row["cpu_nodes"]) for row in report.result["buckets"]] == [
        (f"{n}.onnx", 1, 0) for n in (4, 8, 16)
    ]
    assert (report.gates[-1].name, report.warnings) == ("padding", [])
    session = qdqsel.InferenceSession(folder)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("ids", [1, "ids:1"]), ("mask", [1, "ids:1"])]
    assert not session.loaded_buckets
    assert_answers(session, embedder(), sentences([5, 8], seed=1))
    assert list(session.loaded_buckets) == [(8,)]
    assert_answers(session, embedder(), sentences([2, 4, 9, 16], seed=1))
    assert session.run(["pooled"], sentences([3])[0])[0].shape == (1, 64)


def test_the_weights_are_stored_once(quantized):
    folder, _ = quantized
    stored = [
        {
            onnx.external_data_helper.ExternalDataInfo(t).offset
            for t in onnx.load(file, load_external_data=False).graph.initializer
            if t.external_data
        }
        for file in folder.glob("*.onnx")
    ]
    assert stored == [stored[0]] * 6 and stored[0]
    assert (folder / "weights.bin").stat().st_size < 2.1 * (500 + 2 * 64) * 64


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (sentences([17])[0], "too long: ids:1 is 17, and the largest bucket is 16"),
        (sentences([3])[0] | {"mask": np.ones((1, 4), np.int64)}, "equally long"),
        ({"ids": np.ones((1, 3), np.int64)}, "'mask' is missing"),
        ({name: np.ones((2, 3), np.int64) for name in ("ids", "mask")}, r"has the shape \[2, 3\]"),
    ],
)
def test_an_input_that_fits_no_bucket_is_refused(quantized, feed, message):
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.InferenceSession(quantized[0]).run(None, feed)


@pytest.mark.parametrize("name", ["manifest.json", "8.onnx", "model.onnx", "weights.bin"])
@pytest.mark.parametrize("damage", ["removed", "truncated", "flipped"])
def test_a_damaged_folder_is_refused_with_the_files_name(quantized, tmp_path, name, damage):
    file = shutil.copytree(quantized[0], tmp_path / "copy") / name
    raw = bytearray(file.read_bytes())
    raw[raw.index(b"ids") if name == "manifest.json" else len(raw) // 2] ^= 1
    file.unlink() if damage == "removed" else file.write_bytes(raw[:-9] if damage == "truncated" else raw)
    with pytest.raises(qdqsel.QdqselError, match=name):
        qdqsel.InferenceSession(file.parent)


def test_buckets_are_compiled_into_a_cache_when_first_used(quantized, tmp_path):
    assert_answers(qdqsel.InferenceSession(quantized[0], cache=tmp_path), embedder(), sentences([3]))
    assert len(list(tmp_path.glob("*.bin"))) == 1
    again = qdqsel.InferenceSession(quantized[0], cache=tmp_path)
    assert_answers(again, embedder(), sentences([4]))
    assert again.loaded_buckets[4,].qdqsel_report is None


@pytest.mark.parametrize(("name", "limit"), [("model.onnx", 16), ("model-4.onnx", 4)])
def test_a_drop_in_file_has_the_users_ports_and_never_cuts_an_input(quantized, name, limit):
    session, partitions = in_plain_runtime(quantized[0] / name)
    assert ([each.name for each in (*session.get_inputs(), *session.get_outputs())], partitions) == (
        ["ids", "mask", "tokens", "pooled"],
        1,
    )
    assert_answers(session, embedder(), sentences([1, 3, limit], seed=4))
    with pytest.raises(Exception, match=f"too long: ids:1 can be at most {limit}"):
        session.run(None, sentences([limit + 1])[0])
    with pytest.raises(Exception, match="must be equally long"):
        session.run(None, sentences([3])[0] | {"mask": np.ones((1, 2), np.int64)})


@pytest.mark.parametrize("compiled", [False, True])
def test_a_drop_in_file_hides_integer_and_channels_last_ports(d, tmp_path, compiled):
    model = with_weights("g (float[1, 3, h, 8] x) => (float[1, 4, h, 8] y) {y = Conv(x, k)}", k=(4, 3, 1, 1))
    data = [{"x": d(1, 3, 1 + n % 6, 8)} for n in range(15)]
    qdqsel.quantize(model, folder := tmp_path / "out", data=data, bucket="x:2=6", io="integer", nhwc=["x"])
    if compiled:
        folder = tmp_path / "compiled"
        assert qdqsel.compile(tmp_path / "out", folder, data=data).result.verified
    session, partitions = in_plain_runtime(folder / "model.onnx")
    assert partitions == 1
    for each in (session, qdqsel.InferenceSession(folder)):
        assert_answers(each, model, [{"x": d(1, 3, 5, 8)}])


def test_audit_profile_and_compile_take_a_folder(quantized, tmp_path):
    folder = quantized[0]
    assert qdqsel.audit(folder, data=sentences([3, 20])).summary["stock"]["cpu"] == 0
    largest = quantized[1].result.buckets[-1]
    assert not ESTIMATES or qdqsel.profile(folder).result.profile["whole"]["us"] == largest["estimated_us"]
    assert qdqsel.compile(folder, tmp_path / "compiled").result.verified
    assert len(list((tmp_path / "compiled").glob("*_qnn.bin"))) == 3
    assert_answers(qdqsel.InferenceSession(tmp_path / "compiled"), embedder(), sentences([2, 11], seed=5))
    with pytest.raises(qdqsel.QdqselError, match="also an input"):
        qdqsel.compile(folder, folder)
    with pytest.raises(qdqsel.QdqselError, match="Give the original model"):
        qdqsel.quantize(folder, tmp_path / "again", data=sentences([3]))


def test_a_session_that_forbids_cpu_nodes_still_pads(quantized):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    assert_answers(qdqsel.InferenceSession(quantized[0], options), embedder(), sentences([3]))


def test_a_manifest_says_verified_only_after_an_exam_on_the_htp(quantized, tmp_path):
    qdqsel.quantize(embedder(), tmp_path, data=sentences([2, 3, 4] * 3), bucket="ids:1=4", verify=False)
    said = [json.loads((each / "manifest.json").read_text("utf-8"))["verified"] for each in (quantized[0], tmp_path)]
    assert said == [True, False]


@pytest.mark.parametrize("command", ["lower", "compile", "optimize"])
def test_the_other_commands_take_ragged_files_and_replace_their_own_folder(tmp_path, command):
    onnx.save(embedder(), tmp_path / "m.onnx")
    (tmp_path / "data").mkdir()
    for n, feed in enumerate(sentences([2, 8, 5, 7, 3, 8, 6, 4, 8, 7])):
        np.savez(tmp_path / "data" / f"{n}.npz", **feed)
    qdqsel.lower(embedder(), tmp_path / "out", bucket="ids:1=5", verify=False)
    done = cli(command, "m.onnx", "-o", "out", "--data", "data", "--bucket", "ids:1=4,8", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert sorted(file.name for file in (tmp_path / "out").glob("*.onnx")) == [
        "4.onnx",
        "8.onnx",
        "model-4.onnx",
        "model.onnx",
    ]
    assert json.loads(done.stdout)["result"]["path"] == "out"
    assert_answers(qdqsel.InferenceSession(tmp_path / "out"), embedder(), sentences([3, 7], seed=2), 27)


TWICE = "both = Concat <axis = 1> (x, x)"  # no mask fits this, since its padding lies in the middle


def test_padding_that_changes_the_answer_is_refused_unless_the_pad_value_is_neutral(tmp_path):
    model = with_weights(f"g (float[1, n] x) => (float[1, n] y) {{{TWICE}  top = ReduceMin(both)  y = Sub(x, top)}}")
    feeds = [{"x": np.float32(np.random.default_rng(n).uniform(1, 2, (1, n)))} for n in (3, 8)]
    with pytest.raises(qdqsel.GateError, match=r"padding changes the answer.*x with 0.*'y' changes by"):
        qdqsel.lower(model, tmp_path / "out", data=feeds, bucket={"x:1": [8]})
    assert not list(tmp_path.iterdir())
    qdqsel.lower(model, tmp_path / "out", data=feeds, bucket={"x:1": [8]}, pad_value=3)
    assert_answers(qdqsel.InferenceSession(tmp_path / "out"), model, feeds)


@pytest.mark.parametrize(
    ("bucket", "files"), [(["x:2,3=8x8,16x12"], {"8x8", "16x12"}), (["x:2=8,16", "x:-1=12"], {"8x12", "16x12"})]
)
def test_images_are_cropped_on_both_axes_under_a_stride(tmp_path, bucket, files):
    model = with_weights(
        "g (float[1, 3, h, w] x) => (float[1, 8, a, b] y) {y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, k)}",
        k=(8, 3, 3, 3),
    )
    qdqsel.lower(model, tmp_path / "out", bucket=bucket)
    assert {file.stem for file in (tmp_path / "out").glob("[0-9]*.onnx")} == files
    images = [
        {"x": np.float32(np.random.default_rng(0).uniform(-1, 1, (1, 3, *size)))} for size in ((5, 8), (6, 11), (13, 3))
    ]
    assert_answers(qdqsel.InferenceSession(tmp_path / "out"), model, images)


def test_inputs_that_vary_together_follow_whatever_their_axes_are_called(tmp_path):
    model = with_weights("g (float[1, n] x, float[1, m] z) => (float[1, n] y) {y = Mul(x, z)}")
    data = {name: [np.full((1, n), 0.5, np.float32) for n in (2, 5, 9)] for name in "xz"}
    qdqsel.lower(model, tmp_path / "out", data=data, bucket="x:1=4,8")
    feeds = [{name: data[name][n] for name in data} for n in range(3)]
    assert_answers(qdqsel.InferenceSession(tmp_path / "out"), model, feeds)


def test_a_sample_that_no_bucket_or_tile_takes_is_reported(tmp_path):
    model = with_weights("g (float[1, n] x) => (float[1, n] y) {y = Softmax(x)}")
    report = qdqsel.lower(model, tmp_path / "out", data=[{"x": np.ones((1, n), "f")} for n in (2, 9)], bucket="x:1=8")
    assert "No bucket is large enough for 1 sample" in report.warnings[0]


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 3), st.integers(1, 3), st.integers(150, 400))
def test_the_crop_of_any_strided_and_upsampled_output_is_exact_at_every_length(kernel, stride, pad, up, top):
    def length(n):
        return ((n + pad - kernel) // stride + 1) * up  # ONNX's formula for a convolution

    def run(feed):
        if length(feed["x"].size) <= 0:
            raise qdqsel.runtime.cpu.CpuError("too short")
        return {"y": np.zeros(length(feed["x"].size))}

    (crop,) = Lengths(run, Buckets([[Axis("x", 0)]], [(top,)], {}), {"x": np.zeros(top)}).crops(["y"])
    assert [crop.length.at(n) for n in range(kernel, top + 1)] == [length(n) for n in range(kernel, top + 1)]


def test_an_output_that_flattens_two_dimensions_is_refused(tmp_path):
    model = with_weights("g (float[1, h, w] x) => (float[1, n] y) {r = Relu(x)  y = Flatten(r)}")
    with pytest.raises(qdqsel.GateError, match="cannot be cropped"):
        qdqsel.lower(model, tmp_path / "out", bucket="x:1,2=8x8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket": "ids=4"}, "Cannot read `bucket`"),
        ({"bucket": "ids:1=0,4"}, "Cannot read `bucket`"),
        ({"bucket": "ids:1=4x4"}, "Cannot read `bucket`"),
        ({"bucket": {"ids:1": [4.5]}}, "Cannot read `bucket`"),
        ({"bucket": "idz:1=4"}, "Unknown input 'idz'"),
        ({"bucket": "ids:2=4"}, "axis 2"),
        ({"bucket": ["ids:1=4", "ids:1=8"]}, "twice"),
        ({"bucket": "ids:1=4", "pad_value": 0.5}, "Cannot pad 'ids'"),
        ({"pad_value": 1}, "Add `bucket`"),
        ({"data": sentences([3, 12])}, "`bucket` ids:1=8,16"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.lower(embedder(), tmp_path / "out", **options)


def test_what_format_1_of_buckets_and_of_port_metadata_stored_still_opens():
    (y,) = qdqsel.InferenceSession(ROOT / "tests" / "stored" / "buckets").run(None, {"x": np.float32([[0, 1, -1]])})
    np.testing.assert_allclose(y, np.tanh([[0, 1, -1]]), atol=1e-3)


@pytest.mark.parametrize(("change", "passes"), [(0.003, True), (0.005, False)])
def test_the_padding_gate_goes_by_the_worst_length_and_the_tolerance(change, passes):
    def run(feed):  # padding shows only after exactly three values
        return {"y": np.float32([1, change * (feed["x"].tolist() == [1, 1, 1, 0, 0, 0, 0, 0])])}

    buckets, feeds = Buckets([[Axis("x", 0)]], [(8,)], {}), [{"x": np.ones(n)} for n in (6, 3, 5)]
    with nullcontext() if passes else pytest.raises(qdqsel.GateError, match=r"From 3 to 8.*by 0\.5%"):
        assert padding.check(padding.changes(run, run, buckets, feeds), buckets, 0.004, lambda _: "").passed


def test_a_small_change_from_padding_is_refused(tmp_path):
    model = with_weights(f"""g (float[1, n] x) => (float[1, n] y) <float k = {{0.1}}> {{
        {TWICE}  m = ReduceMean(both)  s = Mul(m, k)  y = Add(x, s) }}""")
    with pytest.raises(qdqsel.GateError, match=r"changes by \d\.\d%"):
        qdqsel.lower(model, tmp_path / "out", data=[{"x": np.ones((1, 8), "f")}], bucket="x:1=8")


def test_what_answers_padding_is_no_part_of_the_snr(d, tmp_path):
    """The padding's answers are loud, so they would flatter the figure."""
    model = with_weights("g (float[1, n] x) => (float[1, n] y) {y = Neg(x)}")
    feeds = [{"x": d(1, 4)} for _ in range(30)]
    report = qdqsel.quantize(
        model,
        tmp_path / "out",
        data=feeds,
        validation=feeds,
        bucket="x:1=64",
        pad_value=3,
        activations="u8",
        verify=False,
    )
    padded = [{"x": np.pad(feed["x"], ((0, 0), (0, 60)), constant_values=3)} for feed in feeds]
    got = np.array([each["y"][:, :4] for each in on_cpu(tmp_path / "out" / "64.onnx", padded)])
    assert report.result.accuracy[0]["snr_db"] == pytest.approx(
        snr_db(-np.array([feed["x"] for feed in feeds]), got), abs=0.3
    )


def test_samples_that_all_fill_the_bucket_still_serve_shorter_inputs(tmp_path):
    report = qdqsel.quantize(embedder(), tmp_path / "out", data=sentences([16] * 20), bucket="ids:1=16")
    assert_answers(qdqsel.InferenceSession(tmp_path / "out"), embedder(), sentences([1, 3, 9], seed=1), 25)
    assert int(report.result.measured_on.split()[0]) > 4
    assert qdqsel.compare(embedder(), tmp_path / "out", data=sentences([2, 16, 7], seed=3)).result.verified


def test_padding_that_matters_only_to_short_inputs_is_refused(d, tmp_path):
    model = with_weights(f"g (float[1, n] x) => (float y) {{{TWICE}  y = ReduceMax <keepdims = 0> (both)}}")
    feeds = [{"x": np.float32([[-1, -1, 1] * n])} for n in range(2, 12)]
    with pytest.raises(qdqsel.GateError, match="padding changes the answer"):
        qdqsel.lower(model, tmp_path / "out", data=feeds, bucket="x:1=64")


def test_padding_that_is_cropped_off_sets_no_range(d, tmp_path):
    model = with_weights("""g (float[n, 16] x) => (float[n, 16] y) <float tiny = {1e-12}, int64[1] last = {1}> {
        p = Mul(x, x)  s = ReduceSum(p, last)  e = Add(s, tiny)  r = Sqrt(e)  k = Reciprocal(r)  y = Mul(x, k) }""")
    report = qdqsel.quantize(model, tmp_path / "out", data=[{"x": d(1 + n % 8, 16)} for n in range(30)], bucket="x:0=8")
    assert (report.promotions, report.result.float_ops) == ([], 0)
    assert_answers(qdqsel.InferenceSession(tmp_path / "out"), model, [{"x": d(3, 16)}], 40)


def test_the_search_sees_nothing_of_what_answers_padding(d):
    model = with_weights("g (float[1, n] x) => (float[1, n] y) {y = Exp(x)}")
    job = open_job(model, {"data": [{"x": d(1, 4)}, {"x": d(1, 16)}], "bucket": "x:1=16"})
    crop = Crop("y", 1, 0, Staircase(1, 1, 0, 0))
    padded = dataclasses.replace(job.contract.buckets, crops=(crop,)).at((16,)).sample({"x": d(1, 4)})
    (answer,) = run_on_cpu(job.prepared, [padded])
    assert (answer["y"][0] != 0).tolist() == [True] * 4 + [False] * 12


def test_smaller_buckets_keep_the_largest_ones_recipe(tmp_path):
    """With the same edits and promotions, they need no weights of their own."""
    options = {"data": sentences([*range(1, 17)] * 2), "activations": "u8", "target_snr": 40, "verify": False}
    reports = [
        qdqsel.quantize(embedder(), tmp_path / sizes, bucket=f"ids:1={sizes}", **options) for sizes in ("16", "2,16")
    ]
    assert reports[1].promotions
    types = ({each.data_type for each in zero_points(onnx.load(tmp_path / "2,16" / f"{n}.onnx"))} for n in (2, 16))
    assert operator.eq(*types)
    assert operator.eq(*((tmp_path / sizes / "weights.bin").stat().st_size for sizes in ("16", "2,16")))


def test_a_masked_mean_stays_on_the_htp_although_an_empty_row_has_no_answer(d, tmp_path):
    model = with_weights("""g (float[4, 16] x, int64[4, 16] mask) => (float[4, 1] y) <int64[1] last = {1}> {
        m = Cast <to = 1> (mask)  kept = Mul(x, m)  s = ReduceSum(kept, last)  n = ReduceSum(m, last)  y = Div(s, n) }""")
    feeds = [{"x": d(4, 16, low=1, high=2), "mask": np.int64([np.arange(16) <= n % 16] * 4)} for n in range(32)]
    result = qdqsel.quantize(model, tmp_path / "out.onnx", data=feeds).result
    assert (result.partitions, result.cpu_nodes, result.float_ops) == (1, 0, 0)
