"""The hooks by which transformers collects outputs, such as routers' logits for a balancing loss.

Dynamo cannot trace them. They only look, so they can run after the graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardtrain.patching import swapped
from shardtrain.tensor.shard import Args, Function

_HOME = "transformers.utils.output_capturing"


@contextmanager
def postponed(block: nn.Module) -> Iterator[None]:
    """Those inside the block run at the end, in their order, unless it raises."""
    hooks = [
        (module, key, hook)
        for module in list(block.modules())[1:]
        for key, hook in module._forward_hooks.items()
        if getattr(hook, "__module__", None) == _HOME
    ]
    fired: list[tuple[int, Args, Any]] = []
    noting = [(m._forward_hooks, key, _noting(n, fired)) for n, (m, key, _) in enumerate(hooks)]
    with swapped(noting):  # type: ignore[arg-type]
        yield
    for number, args, output in fired:
        module, _, hook = hooks[number]
        hook(module, args, output)


def _noting(number: int, fired: list[tuple[int, Args, Any]]) -> Function:
    def hook(module: nn.Module, args: Args, output: Any) -> None:
        fired.append((number, args, output))

    return hook
