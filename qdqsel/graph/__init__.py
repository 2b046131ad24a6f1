"""ONNX helpers alone: values, editing, encodings, inference, folding, ranges and patterns. Nothing of the HTP."""
