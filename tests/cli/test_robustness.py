"""Whatever comes in, the outcome is a right result or a QdqselError, and nothing is left behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOAT_MODEL, QDQ_MODEL, SAMPLES, cli, lowered, needs_links, on_cpu, ops, parse, typed

import qdqsel
from qdqsel import QdqselError
from qdqsel.pipeline.attempts import lower_job, lower_unverified
from qdqsel.pipeline.opening import open_job
from qdqsel.policy import tolerances
from qdqsel.runtime import provider
from qdqsel.sweeps.cases import PATCHED, Draw

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses rlimits and /proc")
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 150))
MODELS = [onnx.load(QDQ_MODEL), onnx.load(FLOAT_MODEL)]
MODELS += [
    typed(PATCHED[op](Draw(0, 1)), "u8").model
    for op in ("If", "Loop", "Scan", "Einsum", "Resize", "MaxPool", "Pad", "ScatterND")
]
edits = st.lists(st.tuples(st.integers(0, 1 << 20), st.integers(0, 255)), min_size=1, max_size=3)


def spoiled(raw, changes):
    raw = bytearray(raw)
    for position, byte in changes:
        raw[position % len(raw)] = byte
    return bytes(raw)


def rewired(model, changes):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    nodes, tensors = model.graph.node, model.graph.initializer
    names = ["", *(name for node in nodes for name in node.output), *(tensor.name for tensor in tensors)]
    for position, choice in changes:
        node, tensor, kind = nodes[position % len(nodes)], tensors[position % len(tensors)], choice % 6
        if kind == 0 and node.input:
            node.input[choice % len(node.input)] = names[position // 7 % len(names)]
        elif kind == 1:
            node.op_type = nodes[choice % len(nodes)].op_type
        elif kind == 2:
            del node.input[-1:]
        elif kind == 3 and node.attribute:
            found = node.attribute[choice % len(node.attribute)]
            found.i, found.s = (choice % 9 - 4, b"") if found.type == found.INT else (0, found.s[1:])
            found.ints[:] = [each - choice % 3 for each in found.ints]
        elif kind == 4:
            array = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(np.full(array.shape, choice % 5 - 2).astype(array.dtype), tensor.name)
            )
        else:
            del node.attribute[-1:]
    return model.SerializeToString()


def runs_in_onnxruntime(raw):
    options = ort.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 4, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnx.checker.check_model(raw, full_check=True)
        session = ort.InferenceSession(raw, options, providers=["CPUExecutionProvider"])
        types = {"tensor(float)": "f", "tensor(bool)": "?", "tensor(int64)": "q"}
        session.run(None, {each.name: np.ones(each.shape, types[each.type]) for each in session.get_inputs()})
    except Exception:
        return False
    return True


@settings(max_examples=EXAMPLES)
@given(st.sampled_from(range(len(MODELS))), edits, st.booleans())
def test_mutated_models(index, changes, bytewise):
    """A model is either refused as bad input before policy sees it, or planned and rewritten without a fault."""
    raw = spoiled(MODELS[index].SerializeToString(), changes) if bytewise else rewired(MODELS[index], changes)
    try:
        job = open_job(raw, {})
        assert job.prepared
    except QdqselError:
        return
    assert qdqsel.audit(raw, static=True).groups
    assert lower_unverified(job).model
    with contextlib.suppress(QdqselError) if not runs_in_onnxruntime(raw) else contextlib.nullcontext():
        assert all(gate.passed for gate in lower_job(job, job.bench()).report.gates)


@pytest.mark.parametrize("index", range(len(MODELS)))
def test_the_models_that_are_mutated_are_sound(index):
    raw = MODELS[index].SerializeToString()
    assert runs_in_onnxruntime(raw)
    job = open_job(raw, {})
    assert lower_job(job, job.bench()).report.gates[-1].passed


@settings(max_examples=EXAMPLES)
@given(edits)
def test_mutated_samples_and_tables(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "mutated"
    near_the_headers = [(position % 200 if byte % 2 else -position % -120, byte) for position, byte in changes]
    path.write_bytes(spoiled(SAMPLES.read_bytes(), near_the_headers))
    with contextlib.suppress(QdqselError):
        assert all(feed["frames"].shape == (1, 16, 12) for feed in open_job(FLOAT_MODEL, {"data": path}).samples)
    path.write_bytes(spoiled(b'version = 1\n[GRU.native.u8]\nv73 = { bound = "3%", source = "measured" }\n', changes))
    with contextlib.suppress(QdqselError):
        assert all(row.bound is None or row.bound >= 0 for row in tolerances.load(path).values())


def capped(kind, limit):
    import resource

    def cap():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(getattr(resource, kind), (limit, limit))
        resource.setrlimit(resource.RLIMIT_CPU, (40, 40))

    return cap


def nested(depth):
    text = "y0 = Abs(x)"
    for n in range(depth):
        text = f"y{n + 1} = If <then_branch = a () => (float[2] y{n}) {{ {text} }}, else_branch = b () => (float[2] e{n}) {{ e{n} = Neg(x) }}> (p)"
    return parse(f"g (float[2] x, bool p) => (float[2] y{depth}) {{ {text} }}")


def doubling_functions(depth):
    header = '<domain: "my", opset_import: ["" : 21, "my" : 1]>'
    functions = (f"{header} F{n + 1} (a) => (c) {{ b = my.F{n}(a)  c = my.F{n}(b) }}" for n in range(depth))
    return parse(
        f"g (float[2] x) => (float[2] y) {{ y = my.F{depth}(x) }} {header} F0 (a) => (c) {{ c = Abs(a) }} {' '.join(functions)}"
    )


@linux
@pytest.mark.parametrize(
    ("model", "status", "message"),
    [
        (nested(26), 2, "more than 24 deep"),
        (doubling_functions(22), 2, "more than 2,000,000 nodes"),
        (
            parse(
                "g (float[1] x) => (float[1] y) <int64[2] s = {1000000, 1000000}> { c = ConstantOfShape(s)  m = ReduceMax <keepdims = 0> (c)  y = Add(x, m) }"
            ),
            0,
            "",
        ),
        (
            parse(
                "g (float[1] x) => (float[1] y) <int64 n = {900000000}, bool t = {1}> { y = Loop <body = b (int64 i, bool c, float[1] h) => (bool d, float[1] k) { d = Identity(c)  f = Cast <to = 1> (i)  k = Add(h, f) }> (n, t, x) }"
            ),
            0,
            "node-budget",
        ),
    ],
    ids=["nesting", "nodes", "folding", "unrolling"],
)
def test_input_past_the_limits_is_dealt_with_in_little_memory_and_time(tmp_path, model, status, message):
    onnx.save(model, tmp_path / "m.onnx")
    done = cli(
        "lower", "m.onnx", "-o", "o.onnx", "--no-verify", cwd=tmp_path, preexec_fn=capped("RLIMIT_DATA", 2 << 30)
    )
    assert done.returncode == status, done.stderr
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize("location", ["../secret", "ABSOLUTE", pytest.param("link", marks=needs_links)])
def test_external_data_may_not_leave_the_models_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(bytes(8))
    (tmp_path / "m").mkdir()
    if location == "link":
        (tmp_path / "m" / "link").symlink_to(tmp_path / "secret")
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[2], data_location=1)
    weight.external_data.add(key="location", value=location.replace("ABSOLUTE", str(tmp_path / "secret")))
    (tmp_path / "m" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(QdqselError, match="outside the model's folder"):
        qdqsel.audit(tmp_path / "m" / "m.onnx", static=True)


def test_sparse_initializers_and_unknown_ops_survive():
    model = parse("g (float[3] x) => (float[3] y) { y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [3]))
    assert on_cpu(lowered(model).model, [{"x": np.zeros(3, "f")}])[0]["y"].tolist() == [0, 5, 0]
    assert ops(lowered(parse("g (float[3] x) => (float[3] y) { y = my.Secret <k = 1> (x) }")).model) == ["Secret"]


@linux
def test_a_full_disk_leaves_no_partial_output(tmp_path):
    done = cli("lower", QDQ_MODEL, "-o", tmp_path / "o.onnx", "--no-verify", preexec_fn=capped("RLIMIT_FSIZE", 4096))
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert done.stderr.startswith("Error: Cannot write")


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@linux
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interruption_leaves_no_output_and_no_process(tmp_path, how):
    (tmp_path / "tmp").mkdir()
    words = [sys.executable, "-m", "qdqsel", "compile", QDQ_MODEL, "--no-verify", "-o", tmp_path / "o.onnx"]
    with subprocess.Popen(
        words,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        # A shell's background job ignores Ctrl-C, and so would every process that it starts.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        children = []
        while not (children and any((tmp_path / "tmp").glob("*/*/log.txt"))) and parent.poll() is None:
            time.sleep(0.02)
            children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        os.kill(parent.pid, getattr(signal, how))
        assert b"Traceback" not in parent.stderr.read()
    assert parent.returncode != 0
    for _ in range(200):
        time.sleep(0.05 * running(children[0]))
    assert not running(children[0])
    left = [path for path in tmp_path.rglob("*") if path.name not in ("tmp", ".ses")]  # ONNX Runtime's own
    assert not (tmp_path / "o.onnx").exists()
    assert not left or how == "SIGKILL"


def test_an_untested_provider_version_is_mentioned_once(monkeypatch):
    monkeypatch.setattr(provider, "TESTED_PROVIDER", (1, 0))
    provider.warn_if_untested.cache_clear()
    with pytest.warns(UserWarning, match="measured with onnxruntime-qnn 1.0") as caught:
        qdqsel.audit(QDQ_MODEL, data=SAMPLES)
    assert len(caught) == 1


@linux
@pytest.mark.parametrize(("kills", "status", "message"), [(1, 0, "1 HTP partition"), (2, 2, "no fault of the model")])
def test_a_lost_backend_is_retried_or_reported_and_never_blamed_on_an_op(tmp_path, kills, status, message):
    words = [sys.executable, "-m", "qdqsel", "lower", QDQ_MODEL, "-o", tmp_path / "o.onnx"]
    with subprocess.Popen(words, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True) as parent:
        killed = set()
        while len(killed) < kills and parent.poll() is None:
            time.sleep(0.02)
            for thread in Path(f"/proc/{parent.pid}/task").iterdir():
                with suppress(OSError):  # the thread or the child has ended
                    for child in set((thread / "children").read_text().split()) - killed:
                        if b"worker" in Path(f"/proc/{child}/cmdline").read_bytes():
                            os.kill(int(child), signal.SIGKILL)
                            killed.add(child)
        printed = parent.stdout.read()
    assert (parent.returncode, message in printed, "diverged" in printed) == (status, True, False), printed
