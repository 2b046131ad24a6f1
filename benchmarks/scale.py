"""Time and memory on very large models: `python benchmarks/scale.py`. It needs 7 GB of scratch space."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import command, measured, table
from onnx import helper, numpy_helper


def save(path, nodes, width, last, initializers):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, width]) for name in ("v0", last))
    graph = helper.make_graph(nodes, "g", [x], [y], initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def chain(path, size):
    """op -> Q -> DQ, each with its own scale. One op in fifty needs a rewrite."""
    nodes, initializers = [], [numpy_helper.from_array(np.uint16(32768), "zero")]
    for n in range(size // 3):
        op = "Softsign" if n % 50 == 49 else ("Tanh", "Add", "Sigmoid", "Mul")[n % 4]
        initializers.append(numpy_helper.from_array(np.float32(1e-4 + n * 1e-10), f"s{n}"))
        nodes += [
            helper.make_node(op, [f"v{n}"] * (2 if op in ("Add", "Mul") else 1), [f"f{n}"], f"op{n}"),
            helper.make_node("QuantizeLinear", [f"f{n}", f"s{n}", "zero"], [f"q{n}"], f"quantize{n}"),
            helper.make_node("DequantizeLinear", [f"q{n}", f"s{n}", "zero"], [f"v{n + 1}"], f"dequantize{n}"),
        ]
    return save(path, nodes, 16, f"v{size // 3}", initializers)


def heavy(path, layers=48, width=4096):
    """3 GB of external weights. Every other layer has an alpha, which is folded into its weight."""
    nodes, initializers, size = [], [], 4 * width * width
    with path.with_suffix(".bin").open("wb") as file:
        for n in range(layers):
            np.full((width, width), n / 1e6, np.float32).tofile(file)
            weight = onnx.TensorProto(name=f"w{n}", data_type=1, dims=[width, width], data_location=1)
            for key, value in {"location": file.name.rpartition("/")[2], "offset": n * size, "length": size}.items():
                weight.external_data.add(key=key, value=str(value))
            initializers.append(weight)
            nodes.append(helper.make_node("Gemm", [f"v{n}", f"w{n}"], [f"v{n + 1}"], alpha=1.0 + n % 2))
    return save(path, nodes, width, f"v{layers}", initializers)


def by_nodes(folder):
    for size in (10_000, 100_000):
        model = chain(folder / "chain.onnx", size)
        load, _ = measured(
            f"subprocess.run([sys.executable, '-c', 'import onnx_ir; onnx_ir.load(r\"{model}\")'])", "import subprocess"
        )
        audit, _ = command("audit", model, "--static", "--json")
        lower, _ = command("lower", model, "-o", folder / "out.onnx", "--no-verify")
        yield f"{size:,}", f"{load:.1f} s", f"{audit:.1f} s", f"{audit / load:.1f}", f"{lower:.1f} s"


def by_weights(folder):
    model = heavy(folder / "heavy.onnx")
    for words in (["audit", "--static"], ["lower", "--no-verify", "-o", folder / "out.onnx"]):
        seconds, megabytes = command(*words, model)
        yield f"`{' '.join(words[:2])}`", f"{seconds:.1f} s", f"{megabytes:.0f} MB"


with tempfile.TemporaryDirectory() as scratch:
    if "weights" not in sys.argv:
        table(
            ["nodes", "`onnx_ir.load`", "`audit --static --json`", "ratio", "`lower --no-verify`"],
            by_nodes(Path(scratch)),
        )
    if "nodes" not in sys.argv:
        table(["3 GB of weights", "time", "peak memory"], by_weights(Path(scratch)))
