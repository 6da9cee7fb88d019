"""PyTorch's counterpart of each layer."""

import numpy as np
import torch
from torch import nn

import deepity as dp
from tests.support.compare import TOLERANCE, assert_close
from tests.support.programs import evaluate, with_gradients

PLAIN = {dp.TanH: nn.Tanh, dp.ReLU: nn.ReLU, dp.HardTanH: nn.Hardtanh}
PLAIN |= {dp.SiLU: nn.SiLU, dp.Softplus: nn.Softplus}


class Residual(nn.Sequential):
    def forward(self, x):
        *layers, skip = self
        return skip(x) + nn.Sequential(*layers)(x)


class Embedding(nn.Embedding):
    def forward(self, x):
        return super().forward(x.long())


class PositionEmbedding(nn.Embedding):
    def forward(self, x):
        return x + self.weight


class Patches(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).flatten(2).mT


class TokenMean(nn.Module):
    def forward(self, x):
        return x.mean(1)


class Attention(nn.MultiheadAttention):
    def __init__(self, width, heads, causal, rotary):
        super().__init__(width, heads, batch_first=True)
        self.causal, self.rotary = causal, rotary

    def forward(self, x):
        tokens, size = x.shape[1], self.head_dim
        if not self.rotary:
            later = torch.ones(tokens, tokens).triu(1).bool() if self.causal else None
            return super().forward(x, x, x, attn_mask=later)[0]
        projected = nn.functional.linear(x, self.in_proj_weight, self.in_proj_bias)
        q, k, v = projected.unflatten(2, (3, -1, size)).permute(2, 0, 3, 1, 4)
        rates = 1e4 ** (-2 * torch.arange(size // 2, dtype=x.dtype) / size)
        turns = torch.exp(1j * torch.arange(tokens)[:, None] * rates.double())
        q, k = (torch.complex(*y.chunk(2, -1)) * turns for y in (q, k))
        q, k = (torch.cat([y.real, y.imag], -1).to(x.dtype) for y in (q, k))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


def in_turn(layers, shape):
    modules = []
    for layer in layers:
        modules.append(torch_layer(layer, shape))
        shape = modules[-1](torch.zeros(2, *shape)).shape[1:]
    return modules


def torch_layer(layer, shape):
    """The module that matches `layer`, for input samples of this shape."""
    match layer:
        case dp.Linear(in_n, out_n, bias):
            return nn.Linear(in_n, out_n, bias)
        case dp.Convolution(out, kh, kw, sh, sw, ph, pw, bias, dilation, groups):
            return nn.Conv2d(shape[0], out, (kh, kw), (sh, sw), (ph, pw), dilation, groups, bias)
        case dp.Convolution1D(out, kernel, stride, pad, bias, dilation, groups):
            return nn.Conv1d(shape[0], out, kernel, stride, pad, dilation, groups, bias)
        case dp.Embedding(count, width):
            return Embedding(count, width)
        case dp.PositionEmbedding():
            return PositionEmbedding(*shape)
        case dp.Attention(heads, causal, rotary):
            return Attention(shape[-1], heads, causal, rotary)
        case dp.Patches(width, size):
            return Patches(shape[0], width, size, size)
        case dp.TokenMean():
            return TokenMean()
        case dp.ConvolutionTranspose(out, kh, kw, sh, sw, ph, pw, bias, extra):
            return nn.ConvTranspose2d(shape[0], out, (kh, kw), (sh, sw), (ph, pw), extra, bias=bias)
        case dp.MaxPool(size, stride, padding):
            return nn.MaxPool2d(size, stride, padding)
        case dp.AvgPool(size, stride, padding):
            return nn.AvgPool2d(size, stride, padding)
        case dp.GlobalMaxPool():
            return nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())
        case dp.LocalResponseNorm(size, alpha, beta, k):
            return nn.LocalResponseNorm(size, alpha, beta, k)
        case dp.GlobalAvgPool():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case dp.Upsample(scale, mode):
            return nn.Upsample(scale_factor=scale, mode=mode)
        case dp.GeLU(approximate):
            return nn.GELU(approximate)
        case dp.Softmax(axis):
            return nn.Softmax(axis)
        case dp.LayerNorm(eps):
            return nn.LayerNorm(shape[-1], eps)
        case dp.RMSNorm(eps):
            return nn.RMSNorm(shape[-1], eps)
        case dp.BatchNorm(eps, momentum):
            return (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0], eps, momentum)
        case dp.GroupNorm(groups, eps):
            return nn.GroupNorm(groups, shape[0], eps)
        case dp.Residual(layers, skip):
            block = Residual(*in_turn(layers, shape))
            block.add_module("skip", torch_layer(skip, shape) if skip else nn.Identity())
            return block
        case dp.Sequential(layers):
            return nn.Sequential(*in_turn(layers, shape))
        case dp.Flatten():
            return nn.Flatten()
        case dp.Reshape(sizes):
            return nn.Sequential(nn.Flatten(), nn.Unflatten(1, sizes))
    return PLAIN[type(layer)]()


def compare(layer, x, backend, dtype):
    """Its keys, its value and every gradient are PyTorch's, at weights that are not the usual."""
    rng = np.random.default_rng(1)
    theirs = torch_layer(layer, x.shape[1:]).double()
    weights = {
        key: p.init(rng, p.shape) + rng.normal(0, 0.1, p.shape) * (not p.is_weight)
        for key, p in layer.parameters(x.shape[1:]).items()
    }
    theirs.load_state_dict({key: torch.tensor(w) for key, w in weights.items()})
    given = torch.tensor(x, requires_grad=x.dtype == float)
    y = theirs(given)
    y.sin().sum().backward()
    traced = with_gradients(lambda x, *w: layer.forward(x, **dict(zip(weights, w, strict=True))))
    results = evaluate(backend, traced, [x], list(weights.values()), dtype)
    assert_close(results["y"], y.detach(), TOLERANCE[dtype])
    for index, tensor in enumerate([given, *map(theirs.get_parameter, weights)]):
        if tensor.requires_grad:
            assert_close(results[f"d{index}"], tensor.grad, TOLERANCE[dtype], f"Gradient {index}")
