"""Hunt for faults of the backend that no rule knows: `python benchmarks/hunt.py [FIRST_SEED COUNT]`.

Each seed gives two or three common layers at a real size. They are rewritten by the rules alone, with no gate, and the
HTP is compared with the CPU on the very same graph. A line is printed for each graph on which the two part.
"""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import qdqsel
from qdqsel.runtime import provider
from qdqsel.runtime.comparator import snr_db
from qdqsel.sweeps.small_models import Fixed, assemble

V73 = 43
LEAST_DB = {"float": 35, "u16": 35, "u8": 20}  # well under what the HTP's own rounding leaves


class Network:
    def __init__(self, seed):
        self.rng, self.nodes, self.given, self.story = np.random.default_rng(seed), [], {}, []
        side = self.pick(5, 7, 8, 10, 12, 13, 14, 16, 19, 20, 26, 28, 32, 40)
        image = (1, self.pick(1, 3, 4, 8, 16, 24, 32, 64), side, self.pick(side, side, side, 4, 1))
        tokens = (1, self.pick(1, 8, 16, 32, 50, 64, 77), self.pick(16, 64, 96, 128))
        self.x, self.shape = "x", self.pick(image, image, image, tokens)
        self.given["x"] = self.normal(*self.shape)
        self.story.append(str(list(self.shape)))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape, scale=1):
        return np.float32(scale * self.rng.normal(size=shape))

    def op(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else f"c{len(self.nodes)}_{n}" for n, each in enumerate(inputs)]
        self.given |= {name: Fixed(each) for name, each in zip(names, inputs) if not isinstance(each, str)}
        self.x = f"v{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, names, [self.x], **attributes))
        self.story.append(f"{op}{attributes or ''}")
        self.shape = tuple(dim.dim_value for dim in self.example().model.graph.output[0].type.tensor_type.shape.dim)
        return self.x

    def example(self):
        return assemble(self.nodes, self.given, [self.x])


def product(n):
    if len(n.shape) == 3:
        return n.op("MatMul", n.x, n.normal(n.shape[2], n.pick(16, 64, 128), scale=n.shape[2] ** -0.5))
    channels, kernel, dilation, stride = n.shape[1], n.pick(1, 1, 3, 3, 5), n.pick(1, 1, 1, 2, 3), n.pick(1, 1, 2)
    groups = n.pick(1, 1, channels)
    filters = channels if groups > 1 else n.pick(3, 8, 16, 32, 64)
    if n.pick(*[False] * 7, True):
        return n.op("ConvTranspose", n.x, n.normal(channels, 8, 2, 2, scale=channels**-0.5), strides=[2, 2])
    weight = n.normal(filters, channels // groups, kernel, kernel, scale=(channels / groups) ** -0.5 / kernel)
    form = {"pads": [dilation * (kernel // 2)] * 4, "strides": [stride] * 2, "dilations": [dilation] * 2}
    n.op("Conv", n.x, weight, n.normal(filters, scale=0.3), kernel_shape=[kernel] * 2, group=groups, **form)
    n.story[-1] += f" to {filters}"
    return n.x


def activation(n):
    x, op = (
        n.x,
        n.pick(
            *[
                "Relu",
                "SiLU",
                "SiLU",
                "Sigmoid",
                "Tanh",
                "Gelu",
                "HardSwish",
                "HardSigmoid",
                "LeakyRelu",
                "Elu",
                "Softmax",
                "Mish",
            ]
        ),
    )
    return n.op("Mul", x, n.op("Sigmoid", x)) if op == "SiLU" else n.op(op, x)


def pool(n):
    if len(n.shape) == 3 or min(n.shape[2:]) < 3:
        return n.op("ReduceMean", n.x, np.int64([-1]))
    kernel, stride, pad = n.pick((2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2))
    op, counts = n.pick(("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}))
    return n.op(op, n.x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[pad] * 4, **counts)


def norm(n):
    op, axis = ("LayerNormalization", -1) if len(n.shape) == 3 else ("InstanceNormalization", 1)
    if np.prod(n.shape[2:]) < 4:
        return activation(n)
    return n.op(op, n.x, 1 + n.normal(n.shape[axis], scale=0.1), n.normal(n.shape[axis], scale=0.1))


def resize(n):
    if len(n.shape) == 3:
        return n.op("Transpose", n.x, perm=[0, 2, 1])
    return n.op("Resize", n.x, "", np.float32([1, 1, 2, 2]), mode=n.pick("nearest", "linear"))


def residual(n):
    x = n.x
    return n.op(n.pick("Add", "Mul"), x, activation(n))


def run(path, feed, soc_model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if soc_model:
        provider.add_to(options, soc_model)
    else:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options, enable_fallback=0).run(None, feed)[0]


def hunt(seed):
    network, kind = Network(seed), ("u16", "u16", "u8", "float")[seed % 4]
    network.pick(product, product, product, pool, norm)(network)
    for _ in range(network.pick(1, 1, 2)):
        network.pick(activation, activation, activation, product, pool, norm, resize, residual)(network)
    model, feeds = network.example()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        if kind == "float":
            qdqsel.lower(model, path, verify=False)
        else:
            qdqsel.quantize(model, path, data=feeds, activations=kind, min_snr=-100, verify=False)
        try:
            decibels = snr_db(run(path, feeds[0], None), run(path, feeds[0], V73))
        except Exception:  # ONNX Runtime's errors share no narrower base
            decibels = -np.inf
    return f"seed {seed}, {kind}, {decibels:.0f} dB: {', '.join(network.story)}" if decibels < LEAST_DB[kind] else ""


def quietly():
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:] or (0, 2000))
    done = found = 0
    while done < count:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quietly) as worker:
                for line in worker.map(hunt, range(first + done, first + count)):
                    done, found = done + 1, found + bool(line)
                    print(line, end="\n" * bool(line), flush=True)
        except BrokenProcessPool:
            print(f"seed {first + done} crashes the backend", flush=True)
            done, found = done + 1, found + 1
    print(f"{found} of {count} graphs are wrong on the emulator.")
