"""The aarch64 wheels, as `.ci/aarch64` runs them under qemu. An empty file stands where the DSP's driver would be."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import FLOAT_MODEL, QDQ_MODEL, ROOT, SAMPLES, cli

import qdqsel

pytestmark = pytest.mark.skipif("QDQSEL_SYSROOT" not in os.environ, reason="run .ci/aarch64")


@pytest.fixture
def listed_npu():
    driver = Path(os.environ["QDQSEL_SYSROOT"], "dev", "fastrpc-cdsp")
    driver.parent.mkdir(exist_ok=True)
    driver.touch()
    yield
    driver.unlink()
    driver.parent.rmdir()


def test_without_an_npu_it_says_what_works_and_that_does(tmp_path):
    with pytest.raises(qdqsel.QdqselError, match="finds no NPU"):
        qdqsel.lower(QDQ_MODEL, tmp_path / "out.onnx")
    assert "tables alone" in qdqsel.audit(QDQ_MODEL).warnings[0]
    assert qdqsel.quantize(FLOAT_MODEL, tmp_path / "out.onnx", data=SAMPLES, verify=False).result.snr_db > 30


def test_the_dsps_libraries_are_on_its_search_path(listed_npu):
    script = f"""
import ctypes, onnxruntime as ort
from qdqsel.runtime import provider
provider.add_to(options := ort.SessionOptions(), None)
ort.InferenceSession({str(QDQ_MODEL)!r}, options)
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
print(provider.has_npu(), getenv(b"ADSP_LIBRARY_PATH").decode(), sep="\\n")"""
    has_npu, path = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-2:]
    assert has_npu == "True"
    assert list(Path(path.split(";")[0]).glob("libQnnHtpV*Skel.so"))


def test_a_dsp_that_does_not_start_is_no_fault_of_the_model(listed_npu):
    done = cli("audit", QDQ_MODEL, "--soc", "X Elite")
    assert (done.returncode, done.stdout) == (2, "")
    assert "did not start (" in done.stderr
    done = cli("doctor", "--json")
    assert (done.returncode, "did not start (" in json.loads(done.stdout)["tiny model"]) == (1, True)


def test_a_context_with_floats_is_refused_on_a_chip_without_them(listed_npu):
    script = f"""
from qdqsel.runtime import host
host.description = lambda: "SM8635"
import qdqsel
qdqsel.InferenceSession({str(ROOT / "tests/stored/context/tanh.onnx")!r})"""
    assert (
        "which has no floats" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
