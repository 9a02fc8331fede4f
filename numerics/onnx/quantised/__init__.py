"""Quantised ONNX graphs, in the Q/DQ form or with integer kernels."""
