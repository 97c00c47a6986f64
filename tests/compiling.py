"""Counts the graphs that a job compiles."""

from contextlib import contextmanager

import torch

COMPILE = {"compile": True}


@contextmanager
def counting():
    """That backend traces and differentiates as the default does, without a C++ compiler."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield graphs
