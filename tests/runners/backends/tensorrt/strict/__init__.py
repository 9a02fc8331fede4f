"""A stand-in for TensorRT and a GPU, which refuses whatever their documentation forbids.

`library.load(major)` gives the module, and `gpu.Gpu` makes torch's CUDA calls work on the CPU. The graph is
run by ONNX's reference evaluator, so the numbers say nothing about TensorRT's own.
"""
