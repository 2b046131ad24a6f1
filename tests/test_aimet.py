"""--encodings, with files that aimet-onnx wrote. AIMET's own simulation is the reference."""

import json

import numpy as np
import onnx_ir as ir
import pytest
from support import ROOT, on_cpu

import qdqsel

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
        (lambda document: document.clear(), "not an AIMET encodings file"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(change, message, tmp_path):
    with pytest.raises(qdqsel.QdqselError, match=message):
        quantize(changed(tmp_path, change), tmp_path)
