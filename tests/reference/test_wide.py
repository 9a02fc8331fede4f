"""The float64 truth itself, against SciPy and exact arithmetic."""

import functools
import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import fft, linalg, signal, special, stats
from scipy.spatial import distance
from torch import special as ts

from numerics._support.formats.precision import Precision
from numerics.comparison.reference import Reference
from numerics.model.source import open_source
from numerics.model.target import Target

CLOSE = 2.0**-24 / 1000
"""The truth may take a thousandth of one float32 rounding."""


def truths(functions, *args, dtype=None):
    """What `compare` holds each function's result against."""
    target = Target.checked(lambda *inputs: {name: each(*inputs) for name, each in functions.items()}, args)
    outputs = Reference(open_source(target, Precision(dtype), 0)).truth.outputs
    return {name: outputs[f"output[{name!r}]"].value.numpy() for name in functions}


def grids():
    """Real, positive and unit arguments, in float32."""
    generator = torch.Generator().manual_seed(0)
    x, y, z = torch.rand(3, 2000, generator=generator)
    return (x - 0.5) * 40, torch.exp(y * 9 - 5), z.clamp(1e-6, 1 - 1e-6)


def of(place, ours, theirs):
    return lambda *args: ours(args[place]), lambda *args: theirs(args[place])


real, positive, unit = (functools.partial(of, place) for place in range(3))
SPECIAL = {
    "erf": real(torch.erf, special.erf),
    "erfc": real(torch.erfc, special.erfc),
    "erfcx": real(ts.erfcx, special.erfcx),
    "erfinv": unit(torch.erfinv, special.erfinv),
    "ndtr": real(ts.ndtr, special.ndtr),
    "log_ndtr": real(ts.log_ndtr, special.log_ndtr),
    "ndtri": unit(ts.ndtri, special.ndtri),
    "gelu": real(F.gelu, lambda x: x * special.ndtr(x)),
    "sigmoid": real(torch.sigmoid, special.expit),
    "logsigmoid": real(F.logsigmoid, special.log_expit),
    "logit": unit(torch.logit, special.logit),
    "expm1": real(torch.expm1, special.expm1),
    "log1p": positive(torch.log1p, special.log1p),
    "entr": positive(ts.entr, special.entr),
    "lgamma": real(torch.lgamma, special.gammaln),
    "digamma": positive(torch.digamma, special.digamma),
    "trigamma": positive(lambda x: torch.polygamma(1, x), lambda x: special.polygamma(1, x)),
    "polygamma": positive(lambda x: torch.polygamma(3, x), lambda x: special.polygamma(3, x)),
    "zeta": positive(lambda x: ts.zeta(2.5, x), lambda x: special.zeta(2.5, x)),
    "i0": real(torch.i0, special.i0),
    "i0e": real(ts.i0e, special.i0e),
    "i1": real(ts.i1, special.i1),
    "i1e": real(ts.i1e, special.i1e),
    "j0": real(ts.bessel_j0, special.j0),
    "j1": real(ts.bessel_j1, special.j1),
    "y0": positive(ts.bessel_y0, special.y0),
    "y1": positive(ts.bessel_y1, special.y1),
    "modified_i0": real(ts.modified_bessel_i0, special.i0),
    "modified_i1": real(ts.modified_bessel_i1, special.i1),
    "k0": positive(ts.modified_bessel_k0, special.k0),
    "k1": positive(ts.modified_bessel_k1, special.k1),
    "k0e": positive(ts.scaled_modified_bessel_k0, special.k0e),
    "k1e": positive(ts.scaled_modified_bessel_k1, special.k1e),
    "spherical_j0": real(ts.spherical_bessel_j0, lambda x: special.spherical_jn(0, x)),
    "airy": real(ts.airy_ai, lambda x: special.airy(x)[0]),
    "legendre": unit(lambda x: ts.legendre_polynomial_p(x, 7), lambda x: special.eval_legendre(7, x)),
    "xlogy": (lambda x, p, _: torch.xlogy(x, p), lambda x, p, _: special.xlogy(x, p)),
    "igamma": (lambda x, p, _: torch.igamma(x.abs(), p), lambda x, p, _: special.gammainc(abs(x), p)),
    "igammac": (lambda x, p, _: torch.igammac(x.abs(), p), lambda x, p, _: special.gammaincc(abs(x), p)),
}
STATISTICS = {
    "var": (lambda x: x.var(1), lambda x: stats.describe(x, 1).variance),
    "std": (lambda x: x.std(1, correction=0), lambda x: stats.moment(x, 2, axis=1) ** 0.5),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:], eps=0), lambda x: stats.zscore(x, 1)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True, eps=1e-300), stats.zscore),
    "softmax": (lambda x: x.softmax(1), lambda x: special.softmax(x, 1)),
    "log_softmax": (lambda x: x.log_softmax(1), lambda x: special.log_softmax(x, 1)),
    "logsumexp": (lambda x: x.logsumexp(1), lambda x: special.logsumexp(x, 1)),
    "attention": (
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, scale=2**-10)[0, 0],
        lambda x: special.softmax(x @ x.T / 1024, 1) @ x,
    ),
    "norm": (lambda x: x.norm(3, 1), lambda x: linalg.norm(x, 3, 1)),
    "cdist": (lambda x: torch.cdist(x[:4], x[4:]), lambda x: distance.cdist(x[:4], x[4:])),
    "svdvals": (torch.linalg.svdvals, linalg.svdvals),
    "rfft": (torch.fft.rfft, fft.rfft),
    "convolution": (
        lambda x: F.conv2d(x[None], x[None, None, :3, :5])[0],
        lambda x: signal.correlate2d(x, x[:3, :5], "valid"),
    ),
}


@functools.cache
def special_truths():
    return truths({name: ours for name, (ours, _) in SPECIAL.items()}, *grids())


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_agree_with_scipy(name):
    wanted = SPECIAL[name][1](*(each.double().numpy() for each in grids()))
    rtol = 1e-9 if name == "trigamma" else CLOSE  # PyTorch cuts its series short.
    atol = 1e-15 if name in ("gelu", "ndtr") else 1e-300  # 1 + erf(x) cancels in the left tail.
    np.testing.assert_allclose(special_truths()[name], wanted, rtol, atol)


def test_statistics_agree_with_scipy():
    x = torch.randn(12, 300) + 100
    found = truths({name: ours for name, (ours, _) in STATISTICS.items()}, x)
    for name, (_, theirs) in STATISTICS.items():
        np.testing.assert_allclose(found[name], theirs(x.double().numpy()), CLOSE, 1e-12, err_msg=name)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_sums_agree_with_exact_arithmetic(dtype):
    """The terms span six decades and cancel. `dtype` must not change the truth."""
    half = torch.randn(2000) * 10 ** (torch.rand(2000) * 6 - 3)
    x, y = torch.cat([half, -half * 1.001]), torch.randn(4000)
    functions = {
        "sum": lambda x, y: x.sum(),
        "cast": lambda x, y: x.float().sum(dtype=torch.float32),
        "mean": lambda x, y: x.mean(),
        "dot": lambda x, y: (x[None] @ y[:, None])[0, 0],
        "var": lambda x, y: x.var(),
        "scatter": lambda x, y: x.new_zeros(1).index_add(0, torch.zeros(4000, dtype=torch.int64), x)[0],
        "cumsum": lambda x, y: x.cumsum(0),
    }
    terms, weights = ([Fraction(value) for value in each.tolist()] for each in (x, y))
    total = sum(terms)
    exact = {
        "sum": math.fsum(x.tolist()),
        "cast": total,
        "mean": total / 4000,
        "dot": sum(map(operator.mul, terms, weights)),
        "var": (sum(each**2 for each in terms) - total**2 / 4000) / 3999,
        "scatter": total,
        "cumsum": list(itertools.accumulate(terms)),
    }
    for name, found in truths(functions, x, y, dtype=dtype).items():
        np.testing.assert_allclose(found, np.array(exact[name], float), rtol=CLOSE, err_msg=name)
