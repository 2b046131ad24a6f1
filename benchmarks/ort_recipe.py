"""ONNX Runtime's own recipe for the QNN provider, and the public model that both tools are given."""

import json
import pydoc_data.topics
from pathlib import Path

import numpy as np
import onnx


def quantize_with_ort(source, output, samples):
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

    arrays = dict(np.load(samples))
    feeds = iter([dict(zip(arrays, values)) for values in zip(*arrays.values())])

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    model = onnx.load(source)
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, arrays[value.name].shape[1:]):
            dim.dim_value = size
    del model.metadata_props[:]  # qnn_preprocess_model fails on a model that has any
    onnx.save(model, output)
    del model
    qnn_preprocess_model(output, output, fuse_layernorm=True)
    quantize(output, output, get_qnn_qdq_config(output, Reader(), activation_type=QuantType.QUInt16))


def prose():
    """Paragraphs of Python's language reference, which comes with the interpreter."""
    paragraphs = (
        " ".join(each.split()) for _, text in sorted(pydoc_data.topics.topics.items()) for each in text.split("\n\n")
    )
    return [each for each in dict.fromkeys(paragraphs) if len(each) > 200 and "::=" not in each]


def minilm(folder, tokens=64):
    """The model, 16 samples to calibrate on, and 4 others."""
    from huggingface_hub import hf_hub_download

    from qdqsel.llm.text import Text

    file = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    words, ids = Text(json.loads(file.read_text("utf-8")), {}), np.zeros((20, 1, tokens), np.int64)
    for row, text in zip(ids, prose()):
        encoded = words.encode(text[:200], special=True)[:tokens]
        row[0, : len(encoded)] = encoded
    for name, part in (("calibration", ids[:16]), ("test", ids[16:])):
        np.savez(folder / f"{name}.npz", input_ids=part, attention_mask=np.int64(part > 0), token_type_ids=0 * part)
    return (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        folder / "calibration.npz",
        folder / "test.npz",
    )
