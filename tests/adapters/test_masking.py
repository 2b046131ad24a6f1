"""Masks and tiles. The reference is ONNX Runtime on the model as it was, at each input's own length."""

import json
import re

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import ROOT, graph, in_plain_runtime, ops, plain_session

import qdqsel
from qdqsel.pipeline.adapting import each_size
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime.comparator import snr_db
from qdqsel.runtime.cpu import open_on_cpu

f32, small = np.float32, st.integers


def normal(*shape):
    return f32(np.random.default_rng(shape).normal(size=shape))


CONSTANTS = {
    **{f"w{k}": normal(4, 4, k) / k for k in range(1, 6)},
    "b": normal(4),
    "g": 1 + normal(4) / 4,
    "two": f32([1, 1]),
    "one": f32(1),
    "time": np.int64([2]),
    "at": np.int64(2),
    "last": np.int64(-1),
    "groups": np.int64([0, 2, -1]),
    "twice": f32([1, 1, 2]),
    "ends": np.int64([0, 0, 1, 0, 0, 2]),
    "lw": normal(2, 8, 4) / 2,
    "lr": normal(2, 8, 2) / 2,
    "joined": np.int64([1, 4, -1]),
}
# Each takes IN, of 4 channels by time, and gives OUT.
LOCAL = {
    "conv": "OUT = Conv<pads = [{before}, {after}], strides = [{stride}], dilations = [{dilation}]>(IN, w{kernel}, b)",
    "transposed": "OUT = ConvTranspose<strides = [{stride}], pads = [{inner}, {inner}]>(IN, w{kernel}, b)",
    "max": "OUT = MaxPool<kernel_shape = [{kernel}], strides = [{stride}], pads = [{inner}, {inner}]>(IN)",
    "average": "OUT = AveragePool<kernel_shape = [{kernel}], pads = [{inner}, {inner}], count_include_pad = {flag}>(IN)",
    "pad": 'OUT = Pad<mode = "{mode}">(IN, ends)',
    "resize": 'OUT = Resize<mode = "{interpolation}">(IN, "", twice)',
    "relu": "OUT = Relu(IN)",
}
GLOBAL = {
    "norm": "OUT = InstanceNormalization(IN, g, b)",
    "group norm": "OUTa = Reshape(IN, groups)  OUTb = InstanceNormalization(OUTa, two, two)  OUTc = Shape(IN)  OUT = Reshape(OUTb, OUTc)",
    "gate": "OUTa = GlobalAveragePool(IN)  OUTb = Sigmoid(OUTa)  OUT = Mul(IN, OUTb)",
    "reduced": "OUTa = Reduce{reduction}(IN, time)  OUTb = Tanh(OUTa)  OUT = Add(IN, OUTb)",
    "attention": "OUTa = Transpose<perm = [0, 2, 1]>(IN)  OUTb = MatMul(OUTa, IN)  OUTc = Softmax<axis = 1>(OUTb)  OUT = MatMul(IN, OUTc)",
    "recurrence": """OUTa = Transpose<perm = [2, 0, 1]>(IN)  OUTb = LSTM<hidden_size = 2, direction = "bidirectional">(OUTa, lw, lr)
        OUTc = Transpose<perm = [2, 1, 3, 0]>(OUTb)  OUT = Reshape(OUTc, joined)""",
    "last": "OUTa = Gather<axis = 2>(IN, last)  OUTb = Unsqueeze(OUTa, time)  OUT = Sub(IN, OUTb)",
    "count": "OUTa = Shape(IN)  OUTb = Gather(OUTa, at)  OUTc = Cast<to = 1>(OUTb)  OUTd = Add(OUTc, one)  OUTe = Div(OUTc, OUTd)  OUT = Mul(IN, OUTe)",
}  # fmt: skip


@st.composite
def layers(draw, kinds):
    kernel = draw(small(1, 5))
    return kinds[draw(st.sampled_from(list(kinds)))].format(
        kernel=kernel,
        stride=draw(small(1, 3)),
        dilation=draw(small(1, 2)),
        before=draw(small(0, 3)),
        after=draw(small(0, 3)),
        inner=draw(small(0, (kernel - 1) // 2)),
        flag=draw(small(0, 1)),
        mode=draw(st.sampled_from(["constant", "reflect", "edge"])),
        interpolation=draw(st.sampled_from(["nearest", "linear"])),
        reduction=draw(st.sampled_from(["Mean", "Max", "Min", "Sum", "L2"])),
    )


def stacked(*lines):
    text = "  ".join(line.replace("IN", f"v{n}").replace("OUT", f"v{n + 1}") for n, line in enumerate(lines))
    used = {name: x for name, x in CONSTANTS.items() if f" {name}," in text or f" {name})" in text}
    return graph(f"(float[1, 4, n] v0) => (float[1, 4, m] v{len(lines)}) {{{text}}}", **used)


def bucketed(model, size):
    return next(each_size(open_job(model, {"bucket": f"v0:2={size}"}), verify=True))


def assert_exact(model, job, lengths):
    with open_on_cpu(job.prepared) as static:
        for feed in ({"v0": normal(1, 4, n)} for n in lengths):
            (truth,), (got,) = plain_session(model).run(None, feed), job.for_users(static)(feed).values()
            assert snr_db(truth, got) > 70


def has_even_steps(lines):
    """A stride that follows an upsampling that follows a stride gives a length with no such formula."""
    changes = "".join(
        "u"
        if re.search(r"Resize|Transpose<strides = \[[23]", each)
        else "d" * bool(re.search(r"strides = \[[23]", each))
        for each in lines
    )
    return not re.search("d.*u.*d|u.*u.*d", changes)


def outputs_at(model, length):
    try:
        return plain_session(model).run(None, {"v0": normal(1, 4, length)})[0].shape[2]
    except Exception:  # too short for a window
        return 0


@settings(max_examples=60)
@given(st.lists(layers(LOCAL | GLOBAL), min_size=1, max_size=4), st.lists(small(30, 96), min_size=2, max_size=2))
def test_any_stack_is_exact_at_any_length(lines, lengths):
    assume(outputs_at(model := stacked(*lines), 12) > 2 and has_even_steps(lines))
    assert_exact(model, bucketed(model, 96), lengths)


def test_a_norm_straight_after_a_group_norm_is_masked_as_a_plain_one():
    model = stacked(GLOBAL["group norm"], GLOBAL["norm"])
    assert_exact(model, bucketed(model, 96), [2, 67])


def test_no_length_is_tried_that_leaves_a_pool_nothing():
    model = stacked("OUT = AveragePool<kernel_shape = [2], count_include_pad = 1>(IN)", GLOBAL["norm"])
    assert_exact(model, bucketed(model, 96), [2, 67])


@settings(max_examples=80)
@given(st.lists(layers(LOCAL), min_size=1, max_size=3), st.lists(small(129, 500), min_size=2, max_size=2))
def test_tiles_of_any_local_stack_give_the_whole(lines, lengths):
    assume(outputs_at(model := stacked(*lines), 16) > 2 and has_even_steps(lines))
    assert_exact(model, bucketed(model, 128), lengths)


CONV = "OUT = Conv<pads = [2, 2]>(IN, w5, b)"


def test_the_halo_is_no_wider_than_the_windows_reach_and_a_global_op_has_none():
    (halo,) = bucketed(
        stacked(CONV, "OUT = Conv<pads = [1, 0], strides = [2]>(IN, w2)", CONV), 64
    ).contract.buckets.halos
    assert (halo.before, halo.after, halo.multiple) == (8, 6, 2)
    assert not bucketed(stacked(CONV, GLOBAL["gate"]), 64).contract.buckets.halos


@pytest.mark.parametrize(
    ("lines", "masks"),
    [
        ([CONV], 0),  # the input is padded with zeros anyway
        ([CONV, "OUT = Conv(IN, w3, b)"], 0),  # which never reads past the end
        (
            [
                CONV,
                CONV,
                "OUTa = Conv<pads = [1, 1]>(IN, w3)  OUTb = Conv<pads = [2, 2]>(IN, w5)  OUT = Add(OUTa, OUTb)",
            ],
            2,
        ),
    ],
)
def test_a_mask_stands_only_where_padding_can_reach_an_answer(lines, masks):
    assert ops(bucketed(stacked(*lines), 32).original).count("Mul") == masks


def test_an_op_that_cannot_be_masked_is_named():
    with pytest.raises(qdqsel.GateError, match="Concat 'twice' sees the padding, and cannot be masked"):
        bucketed(stacked(CONV, "[twice] OUT = Concat<axis = 2>(IN, IN)"), 32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model, path = (
        stacked(CONV, LOCAL["relu"], 'OUT = Pad<mode = "reflect">(IN, ends)', CONV),
        tmp_path_factory.mktemp("masks"),
    )
    data = [{"v0": normal(1, 4, n)} for n in (*range(5, 33, 3), 200, 300)]
    return model, path, qdqsel.quantize(model, path, data=data, bucket="v0:2=16,32")


def test_on_the_htp_masks_keep_one_partition_and_a_session_tiles(folder):
    model, path, report = folder
    drop_in, partitions = in_plain_runtime(path / "model.onnx")
    assert (report.warnings, partitions) == ([], 1)
    for session, length in ((drop_in, 7), (drop_in, 31), (qdqsel.InferenceSession(path), 101)):
        feed = {"v0": normal(1, 4, length)}
        assert snr_db(plain_session(model).run(None, feed)[0], session.run(None, feed)[0]) > 30


def test_the_manifest_lists_the_inputs_that_a_static_file_gains(folder):
    manifest = json.loads((folder[1] / "manifest.json").read_text("utf-8"))
    names = [each["name"] for each in (*manifest["inputs"], *manifest["length_inputs"])]
    assert [each.name for each in onnx.load(folder[1] / "16.onnx").graph.input] == names
    assert {each["kind"] for each in manifest["length_inputs"]} == {"mask", "reflect"}


def test_a_stored_folder_of_version_2_opens(folder):
    feed, session = {"v0": normal(1, 4, 70)}, qdqsel.InferenceSession(ROOT / "tests" / "stored" / "buckets-2")
    assert snr_db(plain_session(folder[0]).run(None, feed)[0], session.run(None, feed)[0]) > 30


@pytest.mark.parametrize(("axis", "size", "is_split"), [(1, 4, True), (1, 1, True), (0, 4, False), (0, 1, False)])
def test_a_batch_of_any_size_runs_if_its_rows_are_independent(tmp_path, axis, size, is_split):
    model, feed = graph(f"(float[n, 4] x) => (float[n, 4] y) {{y = Softmax<axis = {axis}>(x)}}"), {"x": normal(11, 4)}
    qdqsel.lower(model, tmp_path / "out", bucket=f"x:0={size}")
    if is_split:
        assert (
            snr_db(
                plain_session(model).run(None, feed)[0], qdqsel.InferenceSession(tmp_path / "out").run(None, feed)[0]
            )
            > 40
        )
    else:
        with pytest.raises(qdqsel.QdqselError, match="too long"):
            qdqsel.InferenceSession(tmp_path / "out").run(None, feed)
