"""aimet-onnx's recipe for the HTP, with 8-bit weights and u16 activations: `python aimet_recipe.py MODEL OUT SAMPLES`.

It runs in an environment of its own, and imports nothing of qdqsel.
"""

import sys

import aimet_onnx
import numpy as np
import onnx
from aimet_onnx.batch_norm_fold import fold_all_batch_norms_to_weight

source, output, samples = sys.argv[1:]
model, arrays = onnx.load(source), dict(np.load(samples))
for value in model.graph.input:
    for dim, size in zip(value.type.tensor_type.shape.dim, arrays[value.name].shape[1:]):
        dim.dim_value = size
feeds = [dict(zip(arrays, values)) for values in zip(*arrays.values())]
fold_all_batch_norms_to_weight(model)
sim = aimet_onnx.QuantizationSimModel(
    model, param_type="int8", activation_type="int16", config_file="htp_v73", dummy_input=feeds[0]
)
sim.compute_encodings(feeds)
onnx.save(sim.to_onnx_qdq(prequantize_constants=True), output)
