"""Memory and step time of the chunked loss, sequence parallelism and context parallelism.

    python -m benchmarks.sequence [--device cuda]

Memory is what torch's profiler sees allocated on rank 0. Times are medians, with quartiles.
"""

from functools import partial
from itertools import accumulate, takewhile

import lightning.pytorch as pl
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.contenders import Size, fit
from benchmarks.speed import race
from benchmarks.turns import (
    WARM_UP,
    Stopwatch,
    command_line,
    in_turns,
    milliseconds,
    quartiles,
    ratios,
)
from tests.memory import without_late_workers

HEAD = Size(512, 4, 1024, words=32_000)  # two samples, so 2,048 tokens
HEAD_ALONE = Size(512, 0, 1024, words=32_000)
LONG = Size(256, 4, 2048)
STEPS = {Size(128, 12, 32): 3, Size(512, 8, 256): 1}
CONTEXT_STEPS = {**STEPS, LONG: 1}
TIMED = 8
HEAD_IS_DONE = "the backward of the head has ended"


class Allocations(pl.Callback):
    """Of a batch, above what there was before it: after its forward, and at the most
    until the head's backward ends."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        trainer.optimizers[0].zero_grad()
        self._changes, self._device = [], module.device.type
        self._start()
        self._hook = module.net.model.norm.register_forward_hook(self._watch)

    def _watch(self, module, args, hidden):
        self._hook.remove()
        if type(hidden) is torch.Tensor:
            hidden.register_hook(self._mark)

    def _mark(self, gradient):
        with record_function(HEAD_IS_DONE):
            pass

    def on_before_backward(self, trainer, module, loss):
        self._stop()
        self.saved = sum(self._changes)
        self._start()

    def on_after_backward(self, trainer, module):
        self._stop()
        self.peak = max(accumulate(self._changes))

    def _start(self):
        self._profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self._profiler.start()

    def _stop(self):
        self._profiler.stop()
        events = sorted(self._profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        events = takewhile(lambda event: event.name() != HEAD_IS_DONE, events)
        own = (e for e in events if e.device_type().name.lower() == self._device)
        self._changes += [event.nbytes() for event in own if event.name() == "[memory]"]


def measure(size, device, name, turns):
    with without_late_workers():  # the profiler misses what Gloo's threads free
        fit(name, size, 1, [found := Allocations()], device)
    return found.saved / 2**20, found.peak / 2**20


def time_steps(size, device, name, turns):
    fit(name, size, WARM_UP + TIMED, [watch := Stopwatch(turns, 1)], device)
    return watch.seconds, watch.losses


def chunked_loss(device):
    names = ["shardtrain", "shardtrain, chunked"]
    whole, chunked = in_turns(partial(measure, HEAD_ALONE, device), names, 1, device).values()
    print(f"\nHead and loss, {HEAD_ALONE}; one rank")
    print(f"  peak {chunked[1]:.0f} MiB, {chunked[1] / whole[1]:.2f} of {whole[1]:.0f} MiB")
    whole, chunked = in_turns(partial(time_steps, HEAD, device), names, 1, device).values()
    torch.testing.assert_close(chunked[1], whole[1], rtol=1e-5, atol=0)
    print(f"  {HEAD}: {quartiles(ratios(chunked[0], whole[0]), 'x')} of {milliseconds(whole[0])}")


def saved_activations(device):
    run = partial(measure, LONG, device)
    ((alone, _),) = in_turns(run, ["shardtrain, chunked"], 1, device).values()
    print(f"\nSaved activations, {LONG}, chunked loss; {alone:.0f} MiB on one rank")
    names = ["shardtrain TP, chunked", "shardtrain SP", "shardtrain CP, whole weights"]
    for name, (saved, _) in in_turns(run, names, 2, device).items():
        print(f"  {name:28} {saved / alone:.3f} of that", flush=True)


def main():
    options = command_line(__doc__, only=["loss", "saved", "speed", "context"])
    if options.only in (None, "loss"):
        chunked_loss(options.device)
    if options.only in (None, "saved"):
        saved_activations(options.device)
    for size, steps in STEPS.items() if options.only in (None, "speed") else ():
        ours = ["shardtrain SP", "shardtrain, native SP"]
        race(["DTensor SP"], ours, size, steps, 2, options.device)
    if options.only in (None, "context") and options.device == "cpu":
        for size, steps in CONTEXT_STEPS.items():
            ours = ["shardtrain CP", "shardtrain, native CP"]
            race(["FSDP2 with ring CP"], ours, size, steps, 2, options.device)


if __name__ == "__main__":
    main()
