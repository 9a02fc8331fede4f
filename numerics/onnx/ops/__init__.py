"""ONNX's ops as functional torch ops, in the dtypes that the file declares, so that a run can be traced."""
