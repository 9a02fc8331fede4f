"""Real Fourier transforms. Complex values stay inside the graph, since few runtimes can return them.

PyTorch has no 16-bit transforms on the CPU.
"""

import torch

from .cases import Case, Check, aten, each_case, single
from .inputs import holding, normal

real, to_complex = torch.view_as_real, torch.view_as_complex

CASES = [
    single("_fft_r2c/one-sided", lambda x: real(aten._fft_r2c(x, [1], 0, True)), normal(3, 64)),
    single("_fft_r2c/two-dims-scaled", lambda x: real(aten._fft_r2c(x, [0, 1], 1, False)), normal(6, 15)),
    single(
        "_fft_c2r/odd-length",
        lambda x: aten._fft_c2r(to_complex(x), [1], 2, 17),
        holding(normal(3, 9, 2), ((..., 0, 1), 0)),
    ),
    single("rfft/prime-length", lambda x: real(torch.fft.rfft(x, norm="ortho")), normal(2, 401)),
    single("rfft/padded", lambda x: real(torch.fft.rfft(x, n=32, dim=0, norm="forward")), normal(20, 3)),
    single("irfft/round-trip", lambda x: torch.fft.irfft(torch.fft.rfft(x), n=400), normal(2, 400)),
]


@each_case(CASES)
def test_spectral(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
