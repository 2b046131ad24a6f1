"""Models as ONNX Runtime's own quantizer writes them."""

from functools import partial

import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize, quantize_static
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config
from support import assert_on_htp

from qdqsel.sweeps.small_models import Example, from_text

NETWORK = """c = Conv <pads = [1, 1, 1, 1]> (x, w, b)  r = Relu(c)  p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
             s = Sigmoid(p)  m = Mul(p, s)  f = Flatten(m)  g = Gemm <alpha = 0.5> (f, v, k)  y = Softmax(g)"""


class Reader(CalibrationDataReader):
    def __init__(self, feeds):
        self.rest = iter(feeds)

    def get_next(self):
        return next(self.rest, None)


QUANTIZERS = {
    "its defaults, which are signed": quantize_static,
    "u8 and per channel": partial(quantize_static, activation_type=QuantType.QUInt8, per_channel=True),
    "its QNN recipe at u16": lambda source, out, reader: quantize(
        source, out, get_qnn_qdq_config(source, reader, activation_type=QuantType.QUInt16)
    ),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_it_ends_in_one_integer_partition(d, tmp_path, name):
    weights = {
        "w": d.weight(4, 3, 3, 3, reach=0.3),
        "b": d.weight(4),
        "v": d.weight(48, 5, reach=0.3),
        "k": d.weight(5),
    }
    feeds = [{"x": d.image()} for _ in range(8)]
    onnx.save(from_text(NETWORK, feeds[0] | weights).model, tmp_path / "float.onnx")
    QUANTIZERS[name](tmp_path / "float.onnx", tmp_path / "qdq.onnx", Reader(feeds))
    assert_on_htp(Example(onnx.load(tmp_path / "qdq.onnx"), feeds), integer=True, data=feeds)
