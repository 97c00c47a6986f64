"""Tells the host's memory from the card's, in a run where every tensor is the CPU's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from shardtrain.dryrun.capacity.memory import MemoryTracker
from shardtrain.engine.saved_inputs import SavedInputs
from shardtrain.patching import patched
from shardtrain.tensor.host import Host
from shardtrain.trees import Tree


@contextmanager
def counting_host_apart(memory: MemoryTracker) -> Iterator[None]:
    """Tensors cross over only through `Host`. Any other lies where its operands do."""

    def making(method: Callable[..., Tree], *, on_host: bool, pinning: bool) -> object:
        def made(*args: Tree) -> Tree:
            with (
                patched(memory, "follows_operands", False),
                patched(memory, "on_host", on_host),
                patched(memory, "pinning", pinning),
            ):
                return method(*args)

        return made

    def fetch_of(*args: Tree) -> Tree:
        with memory.labelled("saved_inputs"):
            return save(*args)

    save = SavedInputs.fetch_of
    places = {"pinned_like": True, "to_host": True, "on_card_like": False, "to_card": False}
    with ExitStack() as stack:
        stack.enter_context(patched(memory, "follows_operands", True))
        stack.enter_context(patched(SavedInputs, "fetch_of", fetch_of))
        for name, on_host in places.items():
            method = making(getattr(Host, name), on_host=on_host, pinning=name == "pinned_like")
            stack.enter_context(patched(Host, name, method))
        yield
