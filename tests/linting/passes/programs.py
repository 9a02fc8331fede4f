"""What several test files share."""

import io

import torch
from torch import nn
from torch.export import Dim


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("count", torch.tensor(3))

    def forward(self, input):
        return self.function(input)


def exported(function, x, dynamic=False):
    return torch.export.export(Of(function), (x,), dynamic_shapes=({0: Dim.DYNAMIC},) if dynamic else None)


def reloaded(program):
    content = io.BytesIO()
    torch.export.save(program, content)
    content.seek(0)
    return torch.export.load(content)


def nodes(program, name):
    graphs = (each.graph for each in program.graph_module.modules())
    return [node for graph in graphs for node in graph.nodes if str(node.target).startswith(f"aten.{name}.")]


def dtypes(program, name):
    return [str(node.args[0].meta["val"].dtype).removeprefix("torch.") for node in nodes(program, name)]


def size(x):
    return torch.scalar_tensor(x.shape[0], dtype=torch.int64)
