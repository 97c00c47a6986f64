"""Kernels that torch has for CUDA alone, as their formulas."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _kernel(function):
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl(function.__name__, function, key)


# Recurrent layers, without cuDNN.


@_kernel
def _thnn_fused_lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden if input_bias is None else inputs + hidden + input_bias + hidden_bias
    admit, forget, new, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@_kernel
def _thnn_fused_gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    reset, update, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    new = (inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh()
    return new + update * (state - new), inputs


# Convolutions with one group for each channel.


@_kernel
def _conv_depthwise2d(inputs, weight, size, bias, stride, padding, dilation):
    filters = weight.chunk(inputs.shape[1])
    channels = [
        torch.conv2d(channel, own, None, stride, padding, dilation)
        for channel, own in zip(inputs.split(1, 1), filters, strict=True)
    ]
    return torch.cat(channels, 1) + (0 if bias is None else bias[:, None, None])


# SyncBatchNorm. Each works with the channels last, so that statistics broadcast.


def _rows(tensor):
    return tensor.movedim(1, -1).flatten(0, -2)


@_kernel
def batch_norm_stats(inputs, eps):
    variance, mean = torch.var_mean(_rows(inputs), 0, correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(
    inputs, means, inverse_stds, running_mean, running_variance, momentum, eps, counts
):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(inputs, weight, bias, mean, inverse_std, eps):
    normal = (inputs.movedim(1, -1) - mean) * inverse_std
    return (normal if weight is None else normal * weight + bias).movedim(-1, 1).clone()


@_kernel
def batch_norm_backward_reduce(gradient, inputs, mean, inverse_std, weight, *wanted):
    total, moment = _rows(gradient).sum(0), (_rows(gradient) * (_rows(inputs) - mean)).sum(0)
    return total, moment, moment * inverse_std, total.clone()


@_kernel
def batch_norm_backward_elemt(gradient, inputs, mean, inverse_std, weight, total, moment, counts):
    through_statistics = total + (inputs.movedim(1, -1) - mean) * inverse_std**2 * moment
    result = (gradient.movedim(1, -1) - through_statistics / counts.sum()) * inverse_std
    return (result if weight is None else result * weight).movedim(-1, 1).clone()


# Mixtures of experts count their tokens with this. The CPU's takes no integers.


@_kernel
def histc(values, bins=100, min=0, max=0):
    on_host = torch.empty(values.shape, dtype=torch.float64, device="cpu")  # and not pinned
    counts = torch.histc(on_host.copy_(values, non_blocking=True), bins, min, max)
    return counts.to(values, non_blocking=True)
