"""What several test files share."""

import torch

import numerics

X = torch.linspace(-3, 3, 48).reshape(4, 12)


def replay(spec, model, args, **options):
    return numerics.compare(model, args, backends=f"replay:{spec}", case="case", **options).results
