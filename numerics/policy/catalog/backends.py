"""Each backend's facts. Policies, the linter and the plugin read them without loading its adapter."""

from dataclasses import dataclass, replace

ENTRY_POINTS = "numerics.backends"
ON_CUDA = "@cuda"
"""It ends the name of a backend or a candidate that has been moved to the GPU."""


@dataclass(frozen=True)
class Facts:
    """What is known of a backend without running it."""

    adapter: str = ""
    """Its class, as `module:name` inside this package."""
    basis: str = "measured"
    isolated: bool = True
    """Whether it runs in a worker process, where a crash or a hang harms nothing."""
    compiles: bool = True
    fuses: bool = True
    """Whether an op may read a wider value than the one that the op before it returns."""
    exports: bool = False
    """Whether a model reaches it only through an exporter, so that it needs torch.export to succeed."""
    reads_onnx: bool = False
    """Whether it is given the file itself, for a program that was read from one."""
    dynamic: bool = True
    """Whether one compile can take a range of shapes."""
    exposes: bool = True
    """Whether it runs any part of a graph that it is given, and so can show intermediate values."""
    is_eager: bool = False
    """Whether it is itself what an op falls back to."""
    follows_flags: bool = False
    """Whether the policy's TF32 and accumulation flags reach its kernels."""
    lowering: str | None = None
    """The form that it lowers a model to, where the linter has a reader for that."""
    device: str | None = None
    """The shipped policy whose `model` rules say how it computes."""
    narrows_64_bits: bool = False
    """Whether it computes float64 and int64 in 32 bits."""
    exact_division: int | None = None
    """The largest integer that it divides exactly."""


_TENSORRT = Facts(
    "runners.backends.tensorrt:TensorRT",
    exports=True,
    reads_onnx=True,
    follows_flags=True,
    lowering="onnx",
    device="tensorrt",
)
BUILT_IN = {
    "cpu": Facts(
        "runners.backends.cpu:Cpu",
        isolated=False,
        compiles=False,
        fuses=False,
        is_eager=True,
        device="pytorch-cpu",
    ),
    "cuda": Facts(
        "runners.backends.cuda:Cuda", compiles=False, fuses=False, follows_flags=True, device="pytorch-cuda"
    ),
    "inductor": Facts("runners.backends.inductor:Inductor", lowering="inductor"),
    "onnxruntime": Facts(
        "runners.backends.onnxruntime:OnnxRuntime", exports=True, reads_onnx=True, lowering="onnx"
    ),
    "openvino": Facts(
        "runners.backends.openvino:OpenVino",
        exports=True,
        reads_onnx=True,
        narrows_64_bits=True,
        exact_division=2**24,
    ),
    "mlir": Facts("runners.backends.mlir:Mlir", exports=True, reads_onnx=True, lowering="mlir"),
    "tensorrt": _TENSORRT,
    "tensorrt-rtx": replace(_TENSORRT, adapter="runners.backends.tensorrt:TensorRTRtx"),
    "torch-tensorrt": Facts(
        "runners.backends.torch_tensorrt:TorchTensorRT",
        exports=True,
        follows_flags=True,
        device="torch-tensorrt",
    ),
}
PREFIXED = {
    "dynamo": Facts("runners.backends.dynamo:Dynamo"),
    **{name: BUILT_IN[name] for name in ("onnxruntime", "tensorrt", "tensorrt-rtx")},
    "replay": Facts(
        "runners.recording.replay:Replay", "recorded", isolated=False, compiles=False, exposes=False
    ),
    "sim": Facts(
        "runners.backends.simulated:Sim",
        "simulated",
        isolated=False,
        compiles=False,
        fuses=False,
        follows_flags=True,
    ),
}
"""The backends that are named as `PREFIX:SOMETHING`."""
