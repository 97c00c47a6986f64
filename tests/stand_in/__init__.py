"""A stand-in CUDA device and "nccl" backend for torch's CPU build. It is not a GPU.

Tensors carry the real CUDA dispatch keys, so autograd's device thread, CUDA autocast and the
per-card generators are torch's own. Memory and kernels are the CPU's, so it says nothing of speed,
kernels or their workspaces.

| File | Job |
|---|---|
| `build.py` | Compiles `native/`, and gives child processes the device |
| `native/streams.h` | Streams, events, and copies from and to pinned memory that are under way |
| `cuda.py` | `torch.cuda`, and the record of the host's waits for the device |
| `cuda_only.py` | Kernels that the CPU lacks |
| `nccl.py` | The process group, and NCCL's rules |
| `communicator.py` | Moves its bytes between processes, in NCCL's order |
"""
