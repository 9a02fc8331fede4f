"""The suites' own markers. They are registered here, since an installed wheel has no configuration file."""

import pytest

_MARKERS = (
    "numerics_core: a small suite case",
    "numerics_sample: one of a few cases from every family, for a quick run on a compiled backend",
    "pretrained: downloads a pretrained model from Hugging Face",
)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
