"""onnx-ir helpers: values, encodings, inference, ranges, the emitter, load and save."""
