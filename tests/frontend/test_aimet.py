"""--encodings, with files that aimet-onnx wrote. AIMET's own simulation is the reference."""

import json

import numpy as np
import onnx_ir as ir
import pytest
from support import ROOT, on_cpu

import qdqsel
from qdqsel.frontend.aimet import with_encodings
from qdqsel.sweeps.small_models import Fixed, single_op

FOLDER = ROOT / "fixtures" / "aimet"
VERSIONS = ("0.6.1", "1.0.0", "2.0.0")


def quantize(encodings, folder, **options):
    return qdqsel.quantize(
        FOLDER / "small.onnx", folder / "q.onnx", data=FOLDER / "samples.npz", encodings=encodings, **options
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_the_model_gives_what_aimet_simulates(version, tmp_path):
    report = quantize(FOLDER / f"{version}.encodings", tmp_path)
    assert (report.result["partitions"], report.result["cpu_nodes"], report.result["float_ops"]) == (1, 0, 0)
    got = on_cpu(ir.load(tmp_path / "q.onnx"), [{"image": image} for image in np.load(FOLDER / "samples.npz")["image"]])
    off = abs(np.array([each["scores"] for each in got]) - np.load(FOLDER / "simulated.npy"))
    assert np.mean(off < 1e-6) > 0.9  # the bias is rounded too, which moves a few results


def changed(folder, change):
    document = json.loads((FOLDER / "2.0.0.encodings").read_text("utf-8"))
    change(document)
    (folder / "e.json").write_text(json.dumps(document), "utf-8")
    return folder / "e.json"


def test_what_the_file_leaves_out_is_calibrated(tmp_path):
    path = changed(tmp_path, lambda document: document.update(encodings=document["encodings"][::2]))
    assert quantize(path, tmp_path).result["float_ops"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document["encodings"][0].update(name="imago"), "Unknown tensor 'imago'"),
        (lambda document: document["encodings"][0].update(y_scale=0), "scale that is not above zero"),
        (lambda document: document["encodings"][0].update(y_scale=[1] * 7, y_zero_point=0), "7 scales"),
        (lambda document: document.update(version="3.0.0"), "has version 3.0.0"),
        (lambda document: document["encodings"][0].update(y_zero_point=-0.5), "y_zero_point between two steps"),
        (lambda document: document["encodings"][0].update(output_dtype="float8e4m3fn"), "a float of 8 bits"),
        (lambda document: document.clear(), "not an AIMET encodings file"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(change, message, tmp_path):
    with pytest.raises(qdqsel.QdqselError, match=message):
        quantize(changed(tmp_path, change), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [({"zero_point_shift": [0.5]}, "zero_point_shift"), ({"dtype": "FLOAT", "bw": 8}, "8 bits")]
)
def test_what_version_1_cannot_bring_to_the_htp_is_named(change, message, tmp_path):
    document = json.loads((FOLDER / "1.0.0.encodings").read_text("utf-8"))
    document["param_encodings"][0] |= change
    (tmp_path / "e.json").write_text(json.dumps(document), "utf-8")
    with pytest.raises(qdqsel.QdqselError, match=message):
        quantize(tmp_path / "e.json", tmp_path)


def test_scales_in_two_levels_are_read_as_version_2_1_writes_them(tmp_path):
    model = ir.from_proto(single_op("MatMul", np.ones((1, 4), "f"), Fixed(np.ones((4, 3), "f"))).model)
    blocks, channels = [[1, 2, 3], [4, 5, 6]], [0.1, 0.2, 0.4]
    row = {"name": "in1", "output_dtype": "int4", "axis": 0, "block_size": 2}
    row["y_scale"] = {"x": blocks, "x_scale": channels, "axis": 1}
    (tmp_path / "e.json").write_text(json.dumps({"version": "2.1.0", "encodings": [row]}), "utf-8")
    dequantize = with_encodings(model, tmp_path / "e.json").graph[0]
    np.testing.assert_allclose(dequantize.inputs[1].const_value.numpy(), np.multiply(blocks, channels), rtol=1e-6)
