"""Running a session whose inputs or outputs may be bf16. In a feed they are float32, since NumPy has no such type."""

from __future__ import annotations

import ctypes

import numpy as np
import onnxruntime as ort

from qdqsel.runtime.feeds import Feed

_BF16, _ONNX_BF16 = "tensor(bfloat16)", 16


def run_session(session: ort.InferenceSession, feed: Feed, options: ort.RunOptions | None = None) -> Feed:
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if all(each.type != _BF16 for each in (*inputs, *outputs)):
        results = session.run(None, {each.name: feed[each.name] for each in inputs}, options)
    else:
        given = {each.name: _packed(feed[each.name], each.type) for each in inputs}
        results = map(_unpacked, session.run_with_ort_values(None, given, options))
    return {each.name: result for each, result in zip(outputs, results)}


def _packed(array: np.ndarray, kind: str) -> ort.OrtValue:
    if kind != _BF16:
        return ort.OrtValue.ortvalue_from_numpy(array)
    upper_halves = (array.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(upper_halves, _ONNX_BF16)


def _unpacked(value: ort.OrtValue) -> np.ndarray:
    if value.data_type() != _BF16:
        return value.numpy()
    upper_halves = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint16)
    return (upper_halves.astype(np.uint32) << 16).view(np.float32).reshape(value.shape())
