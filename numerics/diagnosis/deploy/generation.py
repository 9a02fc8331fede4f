"""The error at each token of a model that generates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.formats.precision import Precision
from numerics._support.logs import LOG
from numerics.comparison.reference import Reference
from numerics.diagnosis.records import Drift, Progression, TokenChange
from numerics.model.capture.copier import Copier
from numerics.reference.judge.measure import measure

_TOKENS = 12
_NOT_A_PROMPT = "decoder_input_ids", "decoder_attention_mask", "labels", "use_cache", "position_ids"


def generates(model: Any) -> bool:
    """Whether it has the `generate` of transformers."""
    return callable(getattr(model, "can_generate", None)) and bool(model.can_generate())


def token_drift(actual: Sequence[Tensor], expected: Sequence[Tensor], live: Sequence[Tensor] = ()) -> Drift:
    """From each step's scores, a row for each sequence. `live` has the rows that have not ended."""
    errors, first = [], None
    for step, (ours, truth) in enumerate(zip(actual, expected, strict=False)):
        rows = live[step] if live else torch.ones(len(truth), dtype=torch.bool)
        errors.append(measure(ours[rows], truth[rows]).relative_l2)
        (top, picked), (best, wanted) = ours.max(-1), truth.max(-1)
        differs = rows & (top.isnan() | (truth.gather(-1, picked[:, None])[:, 0] != best))
        if first is None and differs.any():
            row = int(differs.nonzero()[0])
            first = TokenChange(step, row, None if top[row].isnan() else int(picked[row]), int(wanted[row]))
    return Drift(tuple(errors), first, has_tokens=True)


def generated(reference: Reference, patched: nn.Module | None) -> Progression | None:
    """Greedy decoding with the cache. Each model is fed the uncast one's tokens, so that steps stay alike."""
    source = reference.source
    assert source.eager
    given = dict(zip(source.target.parameter_names(), source.target.sample.args, strict=False))
    given = {k: v for k, v in {**given, **source.target.sample.kwargs}.items() if k not in _NOT_A_PROMPT}
    uncast, narrow = source.eager.model, Copier(Precision(source.dtype))
    try:
        if (mask := given.get("attention_mask")) is not None and not uncast.config.is_encoder_decoder:
            given = {k: v[mask[:, -1].bool()] if isinstance(v, Tensor) else v for k, v in given.items()}
        truth, tokens = _decoded(uncast, given)
        ends = torch.tensor(uncast.generation_config.eos_token_id or [], dtype=tokens.dtype)
        ended = torch.isin(tokens, ends).cumsum(1) > 0
        live = [~ended[:, step - 1] if step else torch.ones_like(ended[:, 0]) for step in range(len(truth))]
        given = {k: narrow.tensor(v) if isinstance(v, Tensor) else v for k, v in given.items()}
        before, after = (
            None if value is None else token_drift(_decoded(value, given, tokens)[0], truth, live)
            for value in (narrow.model(source.target.model), patched)
        )
    except Exception:
        LOG.debug("the model does not generate from its inputs", exc_info=True)
        return None
    return Progression("generated token, against the uncast model", before, after) if before else None


def _decoded(model: Any, prompt: dict[str, Any], forced: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
    """Each step's raw scores, and the new tokens."""
    steps = iter(() if forced is None else forced.T)

    def force(_: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, next(steps)[:, None], 0.0)

    made = model.generate(
        **prompt,
        max_new_tokens=_TOKENS if forced is None else forced.shape[1],
        do_sample=False,
        num_beams=1,
        logits_processor=[] if forced is None else [force],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return list(made.logits), made.sequences[:, -len(made.logits) :]
