"""A stand-in for a GPU and TensorRT's runtime, which refuses whatever their documentation forbids.

`library.load` gives the module, whose parser and builder are the real ones of TensorRT for RTX, and
`gpu.Gpu` makes torch's CUDA calls work on the CPU. ONNX's reference evaluator runs the graph, so no number is
TensorRT's own.
"""
