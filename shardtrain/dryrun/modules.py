"""Which of the job's modules are running."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import getattr_static, isfunction

from torch import nn
from torchmetrics import Metric

from shardtrain.patching import patched


class ModuleTracker:
    """Wraps `forward`, since hooks miss a direct call of it, and so every recomputation."""

    def __init__(self) -> None:
        self.running: list[nn.Module] = []  # the innermost is last
        self.trace: list[str] = []  # what has run outside metrics since it was last cleared
        self.names: dict[nn.Module, str] = {}

    @property
    def innermost(self) -> str:
        return next((self.names[m] for m in reversed(self.running) if m in self.names), "")

    @property
    def in_metric(self) -> bool:
        return any(isinstance(module, Metric) for module in self.running)

    def note(self, event: str) -> None:
        if not self.in_metric:
            self.trace.append(event)

    @contextmanager
    def tracking(self, root: nn.Module) -> Iterator[None]:
        self.names = {module: name for name, module in root.named_modules()}
        with ExitStack() as stack:
            for kind in {type(module) for module in self.names}:
                if isfunction(getattr_static(kind, "forward")):  # unlike a scripted module's
                    stack.enter_context(patched(kind, "forward", self._tracked(kind.forward)))
            for metric in (module for module in self.names if isinstance(module, Metric)):
                for name in ("update", "compute"):
                    tracked = self._tracked(getattr(metric, name), metric)
                    stack.enter_context(patched(metric, name, tracked))
            yield

    def _tracked(self, method: Callable[..., object], bound_to: Metric | None = None) -> object:
        @wraps(method)
        def tracked(*args: nn.Module, **kwargs: object) -> object:
            self.running.append(args[0] if bound_to is None else bound_to)
            self.note(self.innermost)
            try:
                return method(*args, **kwargs)
            finally:
                self.running.pop()

        return tracked
