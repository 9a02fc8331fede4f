"""The session that `onnxruntime:PROVIDER:level=LEVEL:disable=PASS:KEY=VALUE` asks for."""

from dataclasses import dataclass, replace
from typing import Any

from numerics._support.errors import NumericsError, unknown

CPU = "CPUExecutionProvider"
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
PASSES = tuple(
    "AttentionFusion BiasDropoutFusion BiasGeluFusion BiasSoftmaxFusion CastChainElimination CastElimination "  # noqa: SIM905
    "ClipQuantRewrite CommonSubexpressionElimination ConstantFolding ConstantSharing ConvActivationFusion "
    "ConvAddActivationFusion ConvAddFusion ConvBNFusion ConvMulFusion DivMulFusion DoubleQDQPairsRemover "
    "DynamicQuantizeMatMulFusion EliminateDropout EliminateIdentity EliminateSlice EmbedLayerNormFusion "
    "ExpandElimination FastGeluFusion FuseFp16InitializerToFp32NodeTransformer FuseReluClip "
    "GatherSliceToSplitFusion GatherToSliceFusion GeluApproximation GeluFusionL1 GeluFusionL2 "
    "GemmActivationFusion GemmSumFusion GemmTransposeFusion GroupQueryAttentionFusion LabelEncoderFusion "
    "LayerNormFusionL1 LayerNormFusionL2 MatMulActivationFusion MatMulAddFusion MatMulIntegerToFloatFusion "
    "MatMulNBitsFusion MatMulScaleFusion MatMul_BatchNormalization_Fusion MatmulTransposeFusion "
    "NchwcTransformer NhwcTransformer NoopElimination NotWhereFusion Pad_Fusion PreShapeNodeElimination "
    "QDQFinalCleanupTransformer QDQPropagationTransformer QDQS8ToU8Transformer QDQSelectorActionTransformer "
    "QuickGeluFusion ReluQuantRewrite ReshapeFusion SimplifiedLayerNormFusion SkipLayerNormFusion "
    "TransposeOptimizer TransposeOptimizer_CPUExecutionProvider UnsqueezeElimination "
    "WeightBiasQuantization WhereDummyDq".split()
)
"""The optimiser's passes, as `disabled_optimizers` names them. A release ignores those that it lacks."""
_SUFFIX = "ExecutionProvider"


@dataclass(frozen=True)
class SessionSettings:
    """A provider, an optimisation level, passes to leave out and session entries."""

    provider: str = CPU
    """In any case of letters, until it is looked up among those that are installed."""
    level: str = "all"
    disabled: tuple[str, ...] = ()
    """The optimiser's passes that are left out."""
    entries: tuple[tuple[str, str], ...] = ()
    """Such as `session.x64quantprecision`."""

    @classmethod
    def parse(cls, spec: str) -> "SessionSettings":
        found = cls()
        for part in filter(None, map(str.strip, spec.split(":"))):
            key, equals, value = part.partition("=")
            if not equals:
                stem = part[: -len(_SUFFIX)] if part.lower().endswith(_SUFFIX.lower()) else part
                found = replace(found, provider=CPU if stem.upper() == "CPU" else stem + _SUFFIX)
            elif key == "level":
                if value not in LEVELS:
                    raise NumericsError(f"onnxruntime:{spec}: {unknown('level', value, LEVELS)}")
                found = replace(found, level=value)
            elif key == "disable":
                found = replace(found, disabled=(*found.disabled, *value.split("+")))
            elif "." in key:
                found = replace(found, entries=(*found.entries, (key, value)))
            else:
                raise NumericsError(
                    f'onnxruntime:{spec}: "{key}" is no setting. Write a provider, level=LEVEL, disable=PASS '
                    "or a session entry such as session.x64quantprecision=1, with colons between them."
                )
        return found

    def __str__(self) -> str:
        """As it is written after `onnxruntime`."""
        parts = [
            *([self.provider] if self.provider != CPU else []),
            *([f"level={self.level}"] if self.level != "all" else []),
            *([f"disable={'+'.join(self.disabled)}"] if self.disabled else []),
            *(f"{key}={value}" for key, value in self.entries),
        ]
        return "".join(f":{part}" for part in parts)

    def options(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, LEVELS[self.level])
        for key, value in {"session.intra_op.allow_spinning": "0", **dict(self.entries)}.items():
            options.add_session_config_entry(key, value)
        return options
