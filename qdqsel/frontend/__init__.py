"""What is this model in standard, static ONNX? Loading, checking and preparing. Nothing of the HTP."""
