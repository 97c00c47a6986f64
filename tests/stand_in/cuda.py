"""Importing this makes `torch.cuda` the stand-in. Torch must not have been imported yet."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from types import SimpleNamespace

from tests.stand_in import build

assert "torch" not in sys.modules, "torch looks for CUDA once, when it is imported"
native = ctypes.CDLL(os.environ[build.LIBRARY], ctypes.RTLD_GLOBAL)
native.allocated_bytes.restype = native.peak_bytes.restype = ctypes.c_long

import torch  # noqa: E402

CARDS = int(os.environ[build.CARDS])
BLOCKED = "[stand-in] the host blocks"
# Set while the stream stands behind a collective that cannot finish.
stuck = threading.Event()
_recordings = []


@contextlib.contextmanager
def recorded_waits():
    """A list of each wait of the host for the device, with the line outside torch that made it."""
    _recordings.append(waits := [])
    try:
        yield waits
    finally:
        _recordings.pop()


def caller():
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        is_ours = module in (__name__, "tests.stand_in.nccl")
        if not is_ours and module.partition(".")[0] not in ("torch", "contextlib"):
            return f"{module}:{line}"
    return "torch"


def wait_for_device(why):
    for waits in _recordings:
        waits.append(f"{why} at {caller()}")
    if stuck.is_set():
        print(f"{BLOCKED} in {why} at {caller()}", file=sys.stderr, flush=True)
        # As inside CUDA, where Python's signal handlers do not run.
        before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number, handler in before.items():
                    if callable(handler):
                        signal.signal(number, signal.SIG_IGN)
                        restore.callback(signal.signal, number, handler)
            while stuck.is_set():
                time.sleep(0.05)


_on_wait = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda why: wait_for_device(why.decode()))
native.install(_on_wait)


def _set_device(device):
    native.set_current_card(torch.cuda._get_device_index(device, optional=True))


def _exchange_device(card):
    before = native.current_card()
    if card >= 0:
        native.set_current_card(card)
    return before


class _Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, "cuda" if device is None else device)


def _current_stream(device=None):
    card = torch.cuda._get_device_index(device, optional=True)
    kind = int(torch._C._autograd.DeviceType.CUDA)
    return torch.Stream(stream_id=native.stream_in_use(), device_index=card, device_type=kind)


@contextlib.contextmanager
def _using(stream):
    before = native.stream_in_use()
    native.use_stream(before if stream is None else stream.stream_id)
    try:
        yield
    finally:
        native.use_stream(before)


def _synchronize(device=None):
    wait_for_device("synchronize")
    native.finish_all_copies()


class _Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, "cuda")


# An old card, so that libraries ask for no kernel that only CUDA has.
_PROPERTIES = SimpleNamespace(
    name=build.NAME,
    major=7,
    minor=0,
    total_memory=80 << 30,
    memory_clock_rate=10**6,
    memory_bus_width=4096,
    multi_processor_count=80,
)
vars(torch.cuda).update(
    _initialized=True,
    _lazy_init=lambda: None,
    _exchange_device=_exchange_device,
    _maybe_exchange_device=lambda card: _exchange_device(card),  # Dynamo wants two functions
    is_available=lambda: True,
    is_bf16_supported=lambda including_emulation=True: True,
    is_current_stream_capturing=lambda: False,
    device_count=lambda: CARDS,
    current_device=lambda: native.current_card(),
    set_device=_set_device,
    get_device_properties=lambda device=None: _PROPERTIES,
    synchronize=_synchronize,
    empty_cache=lambda: wait_for_device("empty_cache"),
    memory_allocated=lambda device=None: native.allocated_bytes(),
    max_memory_allocated=lambda device=None: native.peak_bytes(),
    reset_peak_memory_stats=lambda device=None: native.reset_peak(),
    Event=_Event,
    Stream=_Stream,
    current_stream=_current_stream,
    stream=_using,
    default_generators=tuple(torch.Generator(f"cuda:{card}") for card in range(CARDS)),
)
for _name in ("_lazy_init", "device_count", "current_device"):
    setattr(torch.cuda.random, _name, getattr(torch.cuda, _name))
for _card, _generator in enumerate(torch.cuda.default_generators):
    native.set_default_generator(_card, ctypes.c_void_p(_generator._cdata))
torch.backends.cudnn.enabled = False


def _copy_of_storage(storage, device):
    """`UntypedStorage(device="cuda")` is compiled out of the CPU build."""
    copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device=device)
    return copy.untyped_storage().copy_(storage)


def _resize_storage(storage, size, on_host=torch.UntypedStorage.resize_):
    """As is this, with which FSDP2 frees its weights."""
    if storage.device.type != "cuda":
        return on_host(storage, size)
    native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_long(size))
    return storage


torch.UntypedStorage.resize_ = _resize_storage
torch.UntypedStorage.clone = lambda self: _copy_of_storage(self, self.device)
torch.storage._to = lambda self, device, non_blocking: (
    self if self.device == device else _copy_of_storage(self, device)
)

# It would load kernels for a real card, and peft and diffusers import it wherever they find it.
sys.modules["bitsandbytes"] = None
