"""Importing this gives torch.distributed an "nccl" backend for the stand-in device.

Its rules are those of torch's ProcessGroupNCCL.cpp and of the type table in NCCLUtils.hpp:

- Tensors are dense, contiguous, on one card, and of one type that NCCL knows.
- A group's operations run in order, sends and receives among them. Tags mean nothing. Only a
  batch of sends and receives may cross.
- `wait` orders the stream and does not stop the host. So a collective that cannot finish tells
  the host nothing, until it waits for the device, and only an abort ends that wait.

Where NCCL would silently give garbage, this raises: calls that do not match, and a buffer that is
used before its wait.
"""

import ctypes
import itertools
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent import futures
from datetime import timedelta

from tests.stand_in import build, cuda
from tests.stand_in.communicator import Communicator

# isort: split
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import _disable_current_modes

# Results must exist before the host goes on. After this many seconds without them, the collective
# counts as one that never finishes. Tests of failures lower it.
patience = 100.0
calls = Counter()
in_flight = []

_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
_TYPES = _FLOAT8 | {
    torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
}  # fmt: skip
_REDUCTIONS = {"SUM": "sum", "AVG": "sum", "PRODUCT": "prod", "MAX": "amax", "MIN": "amin"}
_serials = itertools.count()


def _check(tensors, card):
    for tensor in tensors:
        if tensor.is_cpu:
            raise RuntimeError("No backend type associated with device type cpu")
        if tensor.layout != torch.strided:
            raise ValueError("Tensors must be CUDA and dense")
        formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        if not any(tensor.is_contiguous(memory_format=format) for format in formats):
            raise ValueError("Tensors must be contiguous")
        if tensor.device != (card or tensors[0].device):
            raise ValueError(f"Tensor found on {tensor.device}, but the group is on {card}")
        if tensor.dtype not in _TYPES:
            raise TypeError(f"This data type is not supported for NCCL: {tensor.dtype}")


def _as_real(tensors):
    return [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]


def _read(tensor):
    """Its memory as it lies, whatever its strides, which is all that NCCL sees."""
    with _disable_current_modes():
        # This raises if another collective, or a copy, has yet to write it.
        torch.empty_like(tensor.data, device="cpu").copy_(tensor.data, non_blocking=True)
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _reduced(parts, dtype, name):
    if not parts[0]:
        return b""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        values = torch.stack([torch.frombuffer(bytearray(part), dtype=dtype) for part in parts])
        total = getattr(torch, _REDUCTIONS[name])(values, 0)
        total = (total / len(parts) if name == "AVG" else total).to(dtype)
        return ctypes.string_at(total.data_ptr(), total.nbytes)


def _reduction(tensor, options):
    name = next(name for name in _REDUCTIONS if options.reduceOp == getattr(dist.ReduceOp, name))
    if tensor.dtype in _FLOAT8:  # some cards take some of these
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if name == "AVG" and tensor.dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    return name


class Work(dist.Work):
    """Owns its tensors until it is waited for. `results(arrived)` are the bytes for `written`."""

    def __init__(self, group, name, messages, read, written, results):
        super().__init__()
        self.group, self.name = group, name
        self._read, self._written, self._results = read, written, results
        self._serial, self._began = ctypes.c_long(next(_serials)), time.monotonic()
        label = f"{name} from {cuda.caller()}".encode()
        for is_written, tensors in enumerate([read, written]):
            for tensor in tensors:
                start, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_long(tensor.nbytes)
                cuda.native.lend_buffer(self._serial, label, start, size, is_written)
        self._arrived = group.communicator.start(messages)
        in_flight.append(self)

    def is_completed(self):
        return self._arrived is None or self._arrived.done()

    def wait(self, timeout=None):
        if self._arrived is None:
            return True
        while not (self._arrived.done() or cuda.stuck.is_set()):
            if not futures.wait([self._arrived], 0.05).done and self._is_hopeless():
                cuda.stuck.set()
                threading.Thread(target=self.group.watchdog, daemon=True).start()
        arrived, results = self._arrived, self._results
        self._arrived = self._results = self._read = None
        in_flight.remove(self)
        cuda.native.return_buffers(self._serial)
        if not cuda.stuck.is_set() and not self.group.communicator.aborted:
            for tensor, data in zip(self._written, results(arrived.result()), strict=True):
                ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
        return True

    def _is_hopeless(self):
        return time.monotonic() - self._began > patience

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._written)
        return future


class ProcessGroupNCCL(dist.ProcessGroup):
    supports_splitting = True

    class Options:
        split_from = None

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self._timeout, self._name, self._card = options._timeout, options.group_name, None
        self._store, self._communicator = store, None
        self._operations = 0
        if options.split_from:
            options.split_from.perform_nocolor_split(None)

    @property
    def communicator(self):
        """Made at its first use, as torch's are."""
        if self._communicator is None:
            if self.rank() == 0:
                self._store.set("folder", tempfile.mkdtemp(dir=os.environ[build.MAILBOXES]))
            self._communicator = Communicator(self._store.get("folder").decode(), self.rank())
        return self._communicator

    def watchdog(self):
        time.sleep(self._timeout.total_seconds())
        if cuda.stuck.is_set():
            print("[stand-in] a collective has timed out", file=sys.stderr, flush=True)
            os.abort()

    def abort(self):
        if self._communicator is not None:
            self._communicator.aborted = True
        cuda.stuck.clear()

    def shutdown(self):
        cuda.wait_for_device("destroy_process_group")

    def perform_nocolor_split(self, device):
        """With a bound card, each new group is a collective of all ranks, members or not."""
        calls["split"] += 1
        self._everyones("split", None, [], [], b"", lambda parts: []).wait()

    def eager_connect_single_device(self, device):
        self.bound_device_id = self._card = device

    def _start(self, name, messages, read, written, results):
        if self.communicator.aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        calls[name] += 1
        return Work(self, name, messages, read, written, results)

    def _everyones(self, name, options, read, written, data, results, signature=()):
        """A collective: `results` gets every rank's `data`."""
        tensors = [*read, *written]
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise TypeError("output tensor must have the same type as input tensor")
        self._card = self._card or (tensors[0].device if tensors else None)
        self._operations += 1
        call = (name, *signature, *(str(tensor.dtype) for tensor in tensors[:1]))
        own = (call, self._card, data)

        def checked(arrived):
            for peer, (theirs, card, _) in arrived.items():
                if theirs != call:
                    raise RuntimeError(f"NCCL would pair {call} with rank {peer}'s {theirs}")
                if card == self._card is not None:
                    raise RuntimeError(f"Duplicate GPU detected: rank {peer} is on {card} too")
            return results([arrived.get(rank, own)[2] for rank in range(self.size())])

        peers = (rank for rank in range(self.size()) if rank != self.rank())
        work = self._start(name, dict.fromkeys(peers, own), read, written, checked)
        if not getattr(options, "asyncOp", True):
            work.wait()
        return work

    def _collective(self, name, options, source, written, results, *signature):
        _check([source, *written], self._card)
        signature = (source.numel(), *signature)
        return self._everyones(name, options, [source], written, _read(source), results, signature)

    def allreduce(self, tensors, options):
        [tensor] = tensors = _as_real(tensors)
        how = _reduction(tensor, options)

        def results(parts):
            return [_reduced(parts, tensor.dtype, how)]

        return self._collective("all_reduce", options, tensor, tensors, results, how)

    def reduce(self, tensors, options):
        [tensor] = tensors = _as_real(tensors)
        root = options.rootRank
        how, written = _reduction(tensor, options), tensors if root == self.rank() else []

        def results(parts):
            return [_reduced(parts, tensor.dtype, how) for _ in written]

        return self._collective("reduce", options, tensor, written, results, how, root)

    def broadcast(self, tensors, options):
        [tensor] = tensors = _as_real(tensors)
        root = options.rootRank
        written = [] if root == self.rank() else tensors

        def results(parts):
            return [parts[root] for _ in written]

        return self._collective("broadcast", options, tensor, written, results, root)

    def allgather(self, outputs, inputs, options=None):
        [source], [written] = inputs, outputs
        if [tensor.numel() for tensor in written] != [source.numel()] * self.size():
            raise ValueError("The stand-in gathers only tensors of one size")
        return self._collective("all_gather", options, source, written, list)

    def all_gather_single(self, output, source, options):
        if output.numel() != source.numel() * self.size():
            raise ValueError("output tensor size must be equal to world_size times input size")
        return self._collective("all_gather", options, source, [output], lambda p: [b"".join(p)])

    def reduce_scatter_single(self, output, source, options):
        if source.numel() != output.numel() * self.size():
            raise ValueError("input tensor must be the same size as output size times world size")
        how, start = _reduction(source, options), self.rank() * output.nbytes

        def results(parts):
            own = [part[start : start + output.nbytes] for part in parts]
            return [_reduced(own, source.dtype, how)]

        return self._collective("reduce_scatter", options, source, [output], results, how)

    def all_to_all_single(self, output, source, output_sizes, source_sizes, options):
        _check([source, output], self._card)
        data, sent = _read(source), self._split(source, source_sizes)
        ends = list(itertools.accumulate(sent, initial=0))
        pieces = [data[start:end] for start, end in itertools.pairwise(ends)]
        expected = self._split(output, output_sizes)

        def results(parts):
            received = [theirs[self.rank()] for theirs in parts]
            if list(map(len, received)) != expected:
                raise RuntimeError("NCCL would pair all_to_all's pieces of different sizes")
            return [b"".join(received)]

        return self._everyones("all_to_all", options, [source], [output], pieces, results)

    def _split(self, tensor, rows):
        """Each rank's bytes."""
        rows = rows or [len(tensor) // self.size()] * self.size()
        if len(rows) != self.size() or sum(rows) != len(tensor):
            raise RuntimeError("Split sizes do not match the group's size and dimension 0")
        return [count * tensor.shape[1:].numel() * tensor.element_size() for count in rows]

    def barrier(self, opts=None):
        nothing = torch.zeros(1, device=self._card or "cuda")
        work = self.allreduce([nothing], dist.AllreduceOptions())
        work.wait()
        cuda.wait_for_device("barrier")
        return work

    def send(self, tensors, peer, tag):
        return self.send_and_receive([(tensors[0], peer)], [])

    def recv(self, tensors, peer, tag):
        return self.send_and_receive([], [(tensors[0], peer)])

    def send_and_receive(self, sends, receives):
        """One batch, of tensors and their peers. A send ends only once it has been received."""
        _check([tensor for tensor, _ in (*sends, *receives)], self._card)
        call = "send and receive"
        messages = {peer: (call, [], []) for _, peer in (*sends, *receives)}
        for tensor, peer in sends:
            messages[peer][1].append(_read(tensor))
        for tensor, peer in receives:
            messages[peer][2].append(tensor.nbytes)

        def results(arrived):
            for peer, (theirs, sent, expected) in arrived.items():
                _, own_sent, own_expected = messages[peer]
                sizes = (list(map(len, own_sent)), own_expected)
                if theirs != call or sizes != (expected, list(map(len, sent))):
                    raise RuntimeError(
                        f"NCCL would hang: rank {peer} does not answer these bytes to send and to"
                        f" receive, {sizes}, in this order"
                    )
            return [arrived[peer][1].pop(0) for _, peer in receives]

        read, written = ([tensor for tensor, _ in pairs] for pairs in (sends, receives))
        return self._start(call, messages, read, written, results)

    # Other versions' names, and what torch's Python expects of a backend.

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single
    _group_start = _group_end = _set_sequence_number_for_group = lambda self: None
    _device_types = property(lambda self: [torch.device("cuda")])
    group_name = property(lambda self: self._name)

    def _get_sequence_number_for_group(self):
        return self._operations

    def _get_backend(self, device):
        return self

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, text):
        pass

    def getBackendName(self):
        return "nccl"

    def getGroupName(self):
        return self._name


def _batch_isend_irecv(operations, others=dist.batch_isend_irecv):
    """Torch batches only for groups that are written in C++."""
    group = operations[0].group
    if not isinstance(group, ProcessGroupNCCL):
        return others(operations)
    sends, receives = (
        [(one.tensor, one.group_peer) for one in operations if one.op is kind]
        for kind in (dist.isend, dist.irecv)
    )
    return [group.send_and_receive(sends, receives)]


c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
c10d.batch_isend_irecv = dist.batch_isend_irecv = _batch_isend_irecv
c10d._NCCL_AVAILABLE = True
torch.cuda.nccl.version = lambda: (0, 0, 0)
c10d.default_pg_nccl_timeout = timedelta(minutes=10)
dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP would time CUDA events
