"""Samples as people lay them out. Each layout must give the very arrays that were saved, in their order."""

import numpy as np
import onnx
import pytest
from support import graph

from qdqsel import QdqselError, limits
from qdqsel.pipeline.opening import open_job

ONE = graph("(float[1, 2] x) => (float[1, 2] y) {y = Relu(x)}")
TWO = graph("(float[1, 2] x, float[1, 2] mask) => (float[1, 2] y) {y = Mul(x, mask)}")
X = np.arange(24, dtype=np.float32).reshape(12, 1, 2)

# The model, and for each sample's number the files of x and of the mask. Any further file holds something else.
LAYOUTS = {
    "with outputs": (ONE, "input_{n}.npy", None, "output_{n}.npy", "labels/{n}.npy"),
    "by class": (ONE, "class{half}/{n}.npy", None),
    "flat tensors": (ONE, "input_{n}.pb", None, "output_{n}.pb"),
    "a file for each input": (TWO, "x_{n}.npy", "mask_{n}.npy"),
    "a folder for each input": (TWO, "x/{n}.npy", "mask/{n}.npy"),
    "a folder for each sample": (TWO, "{n}/input_0.npy", "{n}/input_1.npy", "{n}/output_0.npy"),
    "ONNX's test data": (TWO, "test_data_set_{n}/input_0.pb", "test_data_set_{n}/input_1.pb"),
}


def save(path, array):
    path.parent.mkdir(exist_ok=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(array), path) if path.suffix == ".pb" else np.save(path, array)


def read(model, data, **options):
    return [[array.tolist() for array in feed.values()] for feed in open_job(model, {"data": data, **options}).samples]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(tmp_path, layout):
    model, *names = LAYOUTS[layout]
    for n, x in enumerate(X):
        for name, array in zip(names, (x, -x, 9 * x, 7 * x)):
            if name:
                save(tmp_path / name.format(n=n, half=n // 6), array)
    assert read(model, tmp_path) == [[x.tolist(), (-x).tolist()][: len(model.graph.input)] for x in X]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a.npy", "b.npy"], "Name each file"), (["x_0.npy", "x_1.npy", "mask_0.npy"], "different numbers")],
)
def test_files_that_do_not_pair_up_are_named(tmp_path, names, message):
    for name in names:
        save(tmp_path / name, X[0])
    with pytest.raises(QdqselError, match=message):
        read(TWO, tmp_path)


def test_arrays_that_were_appended_to_one_file(tmp_path):
    with (tmp_path / "all.npy").open("wb") as file:
        for x in X:
            np.save(file, x)
    assert read(ONE, tmp_path / "all.npy") == [[x.tolist()] for x in X]


@pytest.mark.parametrize(
    ("op", "options", "count"),
    [("Softmax", {}, 12), ("Softmax<axis = 0>", {}, 1), ("Softmax", {"shape": {"x": [4, 2]}}, 3)],
)
def test_rows_for_a_dynamic_batch_are_samples_unless_they_see_each_other(op, options, count):
    model = graph(f"(float[batch, 2] x) => (float[batch, 2] y) {{y = {op}(x)}}")
    assert read(model, {"x": X[:, 0]}, **options) == [[rows.tolist()] for rows in X.reshape(count, -1, 2)]


def test_a_raw_file_has_the_same_limit_as_any_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_BYTES", 4)
    X[0].tofile(tmp_path / "x.raw")
    (tmp_path / "list.txt").write_text("x.raw\n", "utf-8")
    with pytest.raises(QdqselError, match="is over"):
        read(ONE, tmp_path / "list.txt")
