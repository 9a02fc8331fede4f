import torch

from numerics.model.program.digests import tensors_digest
from numerics.runners.recording.tensors import Packer, Unpacker
from tests.runners.recording.models import X


def test_every_kind_of_tensor_is_stored_exactly():
    kinds = (torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.bool, torch.int8)
    tensors = [*map(X.to, kinds), X.t(), X[::2], X[0, 0], X[:0], X[:1, :1], X / 0 * 0, X.cfloat().conj()]
    packer = Packer()
    stored = [packer.add(each) for each in tensors]
    assert tensors_digest(map(Unpacker(packer.packed()).tensor, stored)) == tensors_digest(tensors)
