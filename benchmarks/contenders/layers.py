"""Deepity's layers in a peer's own operations.

Images have their channels last, and weights their outputs last. Weights go by Deepity's keys.
"""

import deepity as dp

BY_NAME = {dp.ReLU: "relu", dp.TanH: "tanh", dp.GeLU: "gelu", dp.SiLU: "silu"}
BY_NAME |= {dp.HardTanH: "hard_tanh"}
WEIGHT_AXES = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}


def applied(lib, layers, weights, x, statistics, prefix=""):
    """`layers` are (place, layer). Batch norms leave their means and gains in `statistics`."""
    is_fresh = False  # nothing else reads x, not even the way back
    for place, layer in layers:
        if is_fresh and isinstance(layer, dp.ReLU):
            x = lib.relu_in_place(x)
        else:
            x = _layer(lib, layer, weights, x, statistics, f"{prefix}{place}.")
        is_fresh = isinstance(layer, dp.Convolution | dp.BatchNorm | dp.Residual)
    return x


def folded(weights, statistics):
    """The weights with each batch norm folded into the convolution before it, which has no bias."""
    weights = dict(weights)
    for key, (mean, gain) in statistics.items():
        *path, place, _ = key.split(".")
        before = ".".join([*path, str(int(place) - 1), ""])
        scale = weights.pop(key + "weight") * gain
        weights[before + "weight"] = weights[before + "weight"] * scale
        weights[before + "bias"] = weights.pop(key + "bias") - mean * scale
    return weights


def _layer(lib, layer, weights, x, statistics, key):
    weight, bias = weights.get(key + "weight"), weights.get(key + "bias")
    if name := BY_NAME.get(type(layer)):
        return getattr(lib, name)(x)
    match layer:
        case dp.Linear():
            return lib.dense(x, weight, bias)
        case dp.Convolution():
            return lib.convolution(x, weight, bias, layer.stride_h, layer.pad_h, layer.groups)
        case dp.BatchNorm():
            if weight is not None:  # or it has been folded
                x, *statistics[key] = lib.batch_norm(x, weight, bias, layer.eps)
            return x
        case dp.Sequential():
            y = applied(lib, enumerate(layer.layers), weights, x, statistics, key)
            if not isinstance(layer, dp.Residual):
                return y
            return y + (
                _layer(lib, layer.skip, weights, x, statistics, key + "skip.") if layer.skip else x
            )
        case dp.LayerNorm():
            return lib.layer_norm(x, weight, bias, layer.eps)
        case dp.RMSNorm():
            return lib.rms_norm(x, weight, layer.eps)
        case dp.GroupNorm():
            return lib.group_norm(x, layer.groups, weight, bias, layer.eps)
        case dp.MaxPool():
            return lib.max_pool(x, layer.size, layer.stride or layer.size, layer.padding)
        case dp.AvgPool():
            return lib.avg_pool(x, layer.size)
        case dp.GlobalAvgPool():
            return x.mean((1, 2))
        case dp.TokenMean():
            return x.mean(1)
        case dp.Flatten():
            return lib.permuted(x, (0, 3, 1, 2)).reshape(len(x), -1)
        case dp.Embedding():
            return lib.embedding(x, weight.T)
        case dp.PositionEmbedding():
            return x + weight.T
        case dp.Patches():
            return lib.convolution(x, weight, bias, layer.size, 0).reshape(len(x), -1, layer.width)
        case dp.Attention():
            return _attention(lib, layer, x, *_under(key, weights))
        case dp.LSTM() | dp.GRU() | dp.ConvLSTM():
            return _last_state(lib, layer, x, _under(key, weights))
    raise NotImplementedError(f"The peers have no {layer!r}.")


def _under(prefix, weights):
    return [x for key, x in weights.items() if key.startswith(prefix)]


def _attention(lib, layer, x, inward, inward_bias, outward, outward_bias):
    def heads(part):
        return part.reshape(*x.shape[:2], layer.heads, -1).swapaxes(1, 2)

    q, k, v = map(heads, lib.split(lib.dense(x, inward, inward_bias), 3))
    mixed = lib.attention(q, k, v, layer.causal).swapaxes(1, 2).reshape(x.shape)
    return lib.dense(mixed, outward, outward_bias)


def _last_state(lib, cell, frames, weights):
    """A cell over a whole sequence. The products of all its inputs are taken at once."""
    kind, (inward, recurrent, *biases) = type(cell).__name__, weights
    start = lib.zeros((*frames.shape[1:-1], recurrent.shape[-2]))
    if kind in lib.fused_cells:
        return lib.fused_cell(kind, frames, start, weights)

    def product(x, weight, bias=None):
        if kind == "ConvLSTM":
            return lib.convolution(x, weight, bias, 1, cell.kernel // 2)
        return lib.dense(x, weight, bias)

    def step(before, given):
        (h, c), own = before, product(before[0], recurrent, *biases[1:])
        if kind == "GRU":
            given, own = lib.split(given, 3), lib.split(own, 3)
            new = lib.tanh(given[2] + lib.sigmoid(given[0] + own[0]) * own[2])
            return new + lib.sigmoid(given[1] + own[1]) * (h - new), c
        admit, keep, new, show = lib.split(given + own, 4)
        c = lib.sigmoid(keep) * c + lib.sigmoid(admit) * lib.tanh(new)
        return lib.sigmoid(show) * lib.tanh(c), c

    drives = product(frames.reshape(-1, *frames.shape[2:]), inward, biases[0])
    return lib.scan(step, (start, start), drives.reshape(*frames.shape[:-1], -1))[0]
