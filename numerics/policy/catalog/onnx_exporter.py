"""What the linter and the simulation both know of torch's ONNX exporter."""

WIDENED = frozenset(("sum", "nansum", "prod", "cumsum", "cumprod", "rms_norm"))
"""The ops whose half-precision inputs it casts to float32."""
