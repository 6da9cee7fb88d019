"""PyTorch: its backward kernels directly where a link is one product, and its fused AdamW."""

from functools import reduce

import torch
import torch.nn.functional as F

from benchmarks.contenders import written_by_hand

aten = torch.ops.aten
WARM_UP_STEPS = 3  # which PyTorch needs before it records a CUDA graph

ACTIVATIONS = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "relu": torch.relu}
BACKWARD = {
    "tanh": aten.tanh_backward,
    "sigmoid": aten.sigmoid_backward,
    "relu": lambda v, a: aten.threshold_backward(v, a, 0),
}


class Torch:
    exp, join = staticmethod(torch.exp), staticmethod(torch.cat)

    def __init__(self, activation, device, layout):
        self.activate, self.backward = ACTIVATIONS[activation], BACKWARD[activation]
        self.device, self.layout = device, layout

    def array(self, values):
        tensor = torch.as_tensor(values, dtype=torch.float32, device=self.device)
        return tensor.contiguous(memory_format=self.layout) if tensor.ndim == 4 else tensor

    weight = array

    def zeros(self, shape):
        return torch.zeros(shape, device=self.device)

    def to_numpy(self, tensor):
        return tensor.cpu().numpy()

    def compiled(self, function):
        function = torch.no_grad()(function)
        return function if self.device == "cpu" else _as_cuda_graph(function)

    def vjp(self, function, *arguments):
        arguments = [x.detach().requires_grad_() for x in arguments]
        with torch.enable_grad():
            y = function(*arguments)
        return y.detach(), lambda v: torch.autograd.grad(y, arguments, v, retain_graph=True)

    def softmax(self, x):
        return x.softmax(-1)

    def log_softmax(self, x):
        return x.log_softmax(-1)

    def activate_back(self, z, a, v):
        return self.backward(v, a)

    def linear(self, conv, a, weight, bias):
        if conv is None:
            return F.linear(a.flatten(1), weight, bias)
        return F.conv2d(a, weight, bias, conv.stride, conv.padding)

    def linear_back(self, conv, a, weight, v):
        if conv is None:
            pull = (v @ weight).view(a.shape)
            return pull.contiguous(memory_format=self.layout) if a.ndim == 4 else pull
        return self._conv_backward(conv, a, weight, v, (True, False, False))[0]

    def linear_gradients(self, conv, a, weight, v):
        if conv is None:
            return v.T @ a.flatten(1), v.sum(0)
        return self._conv_backward(conv, a, weight, v, (False, True, True))[1:]

    def _conv_backward(self, conv, a, weight, v, wanted):
        window = [conv.stride] * 2, [conv.padding] * 2, [1, 1], False, [0, 0], 1
        return aten.convolution_backward(v, a, weight, [len(weight)], *window, wanted)

    def add_scaled(self, x, y, scale):
        return torch.add(x, y, alpha=scale)

    def noise(self, like, draw):
        return torch.randn_like(like)

    def repeat(self, steps, step, carried):
        for number in range(steps):
            carried = step(number, carried)
        return carried

    def scan(self, step, carried, xs):
        return reduce(step, xs, carried)

    def trainable(self, weights, rate, decay):
        groups = [
            {"params": [w for w in weights if w.ndim > 1], "weight_decay": decay},
            {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
        ]
        return weights, torch.optim.AdamW(groups, rate, fused=True, capturable=self.device != "cpu")

    def optimize(self, trainable, gradients, rate, decay):
        weights, optimizer = trainable
        for weight, gradient in zip(weights, gradients, strict=True):
            same_layout = gradient.stride() == weight.stride()
            weight.grad = gradient if same_layout else torch.empty_like(weight).copy_(gradient)
        optimizer.step()
        return trainable


class TorchLayers(Torch):
    """What `layers.py` needs. Its arrays are views, so the memory is in the order PyTorch likes."""

    relu, sigmoid, tanh, silu = map(staticmethod, (torch.relu, torch.sigmoid, torch.tanh, F.silu))
    gelu, hard_tanh, relu_in_place = map(staticmethod, (F.gelu, F.hardtanh, torch.relu_))
    permuted, embedding = staticmethod(torch.permute), staticmethod(F.embedding)
    fused_cells = ("LSTM", "GRU")

    def __init__(self, device, layout):
        self.device, self.layout = device, layout

    def arranged(self, values, axes):
        return self.array(values).permute(axes)

    def indices(self, values):
        return torch.as_tensor(values, device=self.device)

    def one_hot(self, labels, classes):
        return F.one_hot(labels, classes).float()

    def split(self, x, parts):
        return x.chunk(parts, -1)

    def dense(self, x, weight, bias):
        return F.linear(x, weight.T, bias)

    def convolution(self, x, weight, bias, stride, pad, groups=1):
        return _on_images(F.conv2d, x, weight.permute(3, 2, 0, 1), bias, stride, pad, 1, groups)

    def max_pool(self, x, size, stride, pad):
        return _on_images(F.max_pool2d, x, size, stride, pad)

    def avg_pool(self, x, size):
        return _on_images(F.avg_pool2d, x, size)

    def layer_norm(self, x, weight, bias, eps):
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm(self, x, weight, eps):
        return F.rms_norm(x, weight.shape, weight, eps)

    def group_norm(self, x, groups, weight, bias, eps):
        return _on_images(F.group_norm, x, groups, weight, bias, eps)

    def batch_norm(self, x, weight, bias, eps):
        x = x.permute(0, 3, 1, 2)
        y, mean, gain = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
        return y.permute(0, 2, 3, 1), mean, gain

    def attention(self, q, k, v, causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    def fused_cell(self, kind, xs, start, weights):
        """The call that `nn.LSTM` or `nn.GRU` makes."""
        cell, start = (
            (torch.lstm, [start[None]] * 2) if kind == "LSTM" else (torch.gru, start[None])
        )
        return cell(xs, start, [w.t() for w in weights], True, 1, 0.0, True, False, False)[1][0]


def _on_images(function, x, *arguments):
    return function(x.permute(0, 3, 1, 2), *arguments).permute(0, 2, 3, 1)


def _as_cuda_graph(function):
    graph, calls, outputs = torch.cuda.CUDAGraph(), 0, None

    def call(*arguments):
        nonlocal calls, outputs
        calls += 1
        if calls <= WARM_UP_STEPS:
            return function(*arguments)
        if outputs is None:
            with torch.cuda.graph(graph):
                outputs = function(*arguments)
        graph.replay()
        return outputs

    return call


def prepare(case, device="cpu", layout=torch.channels_last):
    return written_by_hand(case, Torch, TorchLayers, device, layout)
