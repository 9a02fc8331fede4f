"""ONNX files as targets and candidates: reading, tracing, converting and cutting them."""
