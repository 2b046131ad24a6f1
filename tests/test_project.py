"""The public API, the layers, the docs and what users have stored."""

import inspect
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import generate
import numpy as np
import onnxruntime as ort
import pytest
from support import ROOT, SAMPLES, cli

import qdqsel
from qdqsel.options import Options, QuantizeOptions, SessionOptions, flags_of
from qdqsel.policy import tolerances
from qdqsel.sweeps import results

STORED = ROOT / "tests" / "stored"
SIGNATURES = {
    "audit": "model static html options",
    "compare": "model result min_snr html options",
    "compile": "model output verify options",
    "install": "",
    "lower": "model output verify reproducer options",
    "quantize": "model output activations calibration target_snr verify min_snr encodings weights options",
    "optimize": "model output target_snr html keep_candidates options",
    "profile": "model html options",
    "record": "command output env",
    "run": "folder command env",
    "use": "folder",
    "register": "session_options options",
    "sweep": "models out k on jobs timeout dask executor options",
    "InferenceSession": "model sess_options provider_options options",
}


def test_the_public_api():
    assert set(qdqsel.__all__) == {*SIGNATURES, "GateError", "QdqselError", "Report", "llm"}
    assert {name: " ".join(inspect.signature(getattr(qdqsel, name)).parameters) for name in SIGNATURES} == SIGNATURES
    assert qdqsel.llm.__all__ == ["Model", "Token", "build", "export", "generate"]
    common = "arch soc data shape freeze state from_ to gate_samples policy tolerance tolerances patch keep_float keep_cpu max_trips node_budget gate_seconds bucket cache_length pad_value"
    assert " ".join(flags_of(Options)) == common
    assert " ".join(flags_of(QuantizeOptions)) == f"{common} metric max_drop snr_outputs validation io nhwc"
    assert " ".join(flags_of(SessionOptions)) == f"{common} verify cache performance_mode"


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(qdqsel, name) for name in SIGNATURES),
        qdqsel.llm.build,
        qdqsel.llm.export,
        qdqsel.llm.Model,
        qdqsel.llm.Model.generate,
    ],
)
def test_public_functions_type_and_explain_each_parameter(function):
    parameters = {name: each for name, each in inspect.signature(function).parameters.items() if name != "self"}
    assert [
        name for name, each in parameters.items() if each.annotation == "Any" or f"{name}: " not in function.__doc__
    ] == []
    assert not parameters or "Raises:" in function.__doc__


def test_imports_point_down():
    pytest.importorskip("importlinter", reason="import-linter is not installed; it finds the same on every platform")
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_help_imports_neither_onnx_nor_onnxruntime():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qdqsel", "--help"], capture_output=True, encoding="utf-8"
    )
    assert "audit" in done.stdout
    assert not re.search(r"\| +(onnx|numpy)", done.stderr)


@pytest.mark.parametrize("name", generate.PAGES)
def test_generated_pages_are_up_to_date(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == generate.PAGES[name](), "Run `python docs/generate.py`."


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    return tmp_path


def run_python(script, folder):
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, env=os.environ | {"PYTHONUTF8": "1"})


def run_command(page, number, folder):
    commands = [part.strip() for block in blocks(page, "sh") for part in re.split("&&|\n", block)]
    ours = [shlex.split(command, comments=True)[1:] for command in commands if command.startswith("qdqsel ")]
    done = cli(*ours[number], cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_runs_without_qdqsel(folder, float_model, least_db):
    """The manual's lines, in a session that refuses to put a node on the CPU."""
    strict = 'options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")\n'
    strict += "ort.set_default_logger_severity(3)\nsession ="  # Wine crashes on a logged warning
    run_python(blocks("docs/model.md", "python")[-1].replace("session =", strict) + "np.save('y', outputs[0])", folder)
    feed = {name: samples[0] for name, samples in np.load(folder / "samples.npz").items()}
    truth = ort.InferenceSession(folder / float_model).run(None, feed)[0]
    assert np.linalg.norm(np.load(folder / "y.npy") - truth) < np.linalg.norm(truth) / 10 ** (least_db / 20)


def test_the_readmes_first_command_and_its_plain_session(checkout):
    assert run_command("README.md", 0, checkout).startswith("Verified")
    (checkout / "fast.onnx").rename(checkout / "minilm.htp.onnx")
    np.savez(checkout / "samples.npz", frames=np.load(SAMPLES)["frames"].reshape(-1, 1, 16, 12))
    assert_runs_without_qdqsel(checkout, "fixtures/keywords.onnx", 25)


@pytest.mark.slow
def test_the_walk_through_minilm_outside_the_clone(tmp_path):
    run_python(blocks("docs/model.md", "python")[0], tmp_path)
    run_command("docs/model.md", 0, tmp_path)
    options = run_command("docs/model.md", 1, tmp_path).partition("QNN options")[2]
    assert " ".join(options.split()) in blocks("docs/model.md", "python")[-1]
    assert run_command("docs/model.md", 2, tmp_path).startswith("Verified")
    assert_runs_without_qdqsel(tmp_path, "minilm.onnx", 25)


def test_the_python_examples(checkout):
    script = "\n".join(blocks("docs/python.md", "python"))
    assert "qdqsel" in script
    run_python(script, checkout)


def test_what_format_1_stored_still_opens():
    assert (
        tolerances.load(STORED / "sweep" / "tolerances.toml")[tolerances.Key("GRU", "native", "u8", "v73")].bound
        == 0.03
    )
    assert [row["status"] for row in results.load(STORED / "sweep").values()] == ["pass"]
    (y,) = qdqsel.InferenceSession(STORED / "context" / "tanh.onnx").run(None, {"in0": np.float32([0, 1])})
    np.testing.assert_allclose(y, np.tanh([0, 1]), atol=1e-3)
    assert len(list(qdqsel.llm.generate(STORED / "bundle", "hi", max_tokens=2))) == 2


def test_every_module_imports_by_its_own_name_and_hides_no_function():
    names = [each.name for each in pkgutil.walk_packages(qdqsel.__path__, "qdqsel.")]
    for name in names:
        scope = {}
        exec(f"import {name} as module", scope)
        assert scope["module"] is sys.modules[name]
    assert type(qdqsel) is type(sys)
    assert all(callable(getattr(qdqsel, name)) for name in SIGNATURES)
