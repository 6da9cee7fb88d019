import numpy as np
import pytest
import torch
from torch import nn

import deepity as dp
from deepity.compiler.trace import images
from deepity.runtime.devices import backend_for
from tests.support.compare import TOLERANCE, assert_close
from tests.support.torch_layers import compare

CASES = [
    (dp.Convolution(5, 3, 3, pad_h=1, pad_w=1), (1, 7, 9)),
    (dp.Convolution(33, 2, 5, 3, 2, 0, 3, bias=False), (3, 11, 6)),
    (dp.Convolution(1, 1, 1, 2, 3, 2, 0), (17, 5, 7)),
    (dp.Convolution(7, 4, 3), (6, 4, 3)),
    (dp.Convolution(5, 3, 2, 2, 1, 2, 1, dilation=(2, 3)), (3, 7, 9)),
    (dp.Convolution(6, 3, 2, groups=3), (15, 4, 5)),
    (dp.Convolution(37, 3, 2, 2, 1, 1, 1, dilation=2, groups=37), (37, 6, 5)),
    (dp.Convolution(6, 1, 1, groups=3), (3, 4, 5)),
    (dp.Convolution1D(5, 3, 2, 1, dilation=2), (3, 11)),
    (dp.Convolution1D(7, 4, bias=False, groups=7), (7, 7)),
    (dp.ConvolutionTranspose(5, 3, 3, 2, 2, 1, 1, output_padding=1), (19, 3, 4)),
    (dp.ConvolutionTranspose(17, 2, 5, 3, 2, 0, 3, False, (2, 0)), (3, 4, 5)),
    (dp.ConvolutionTranspose(1, 4, 3), (6, 1, 1)),
    (dp.MaxPool(2), (19, 7, 5)),
    (dp.MaxPool((3, 2), (2, 1), 1), (3, 6, 7)),
    (dp.AvgPool(3), (19, 7, 10)),
    (dp.AvgPool((2, 5), 3, (1, 2)), (1, 6, 7)),
    (dp.GlobalMaxPool(), (17, 3, 5)),
    (dp.GlobalMaxPool(), (4, 1, 1)),
    (dp.LocalResponseNorm(5), (19, 3, 2)),
    (dp.LocalResponseNorm(4, alpha=2.0, beta=0.5, k=0.3), (7, 2, 3)),
    (dp.LocalResponseNorm(9, alpha=1.0, beta=1.0), (2, 1, 3)),
    (dp.GlobalAvgPool(), (17, 3, 5)),
    (dp.Upsample((2, 3)), (19, 3, 5)),
    (dp.Upsample((3, 2), "bilinear"), (5, 3, 4)),
    (dp.Flatten(), (3, 5, 7)),
    (dp.Reshape(3, -1, 7), (105,)),
    (dp.Reshape((5, 3, 2)), (2, 3, 5)),
]


@pytest.mark.parametrize(
    ("fuse", "dtype"), [(False, "float64"), (True, "float64"), (True, "float32")]
)
@pytest.mark.parametrize(("layer", "shape"), CASES, ids=[type(x).__name__ for x, _ in CASES])
def test_values_and_gradients_are_pytorchs(layer, shape, fuse, dtype, device):
    x = np.random.default_rng(0).normal(size=(7, *shape))
    compare(layer, x, backend_for(device, fuse), dtype)


@pytest.mark.parametrize("seed", range(12))
def test_any_kernel_stride_and_padding(seed, device):
    rng = np.random.default_rng(seed)
    kernel, stride = rng.integers(1, 6, 2).tolist(), rng.integers(1, 4, 2).tolist()
    padding = [int(rng.integers(side // 2 + 1)) for side in kernel]
    channels, out = rng.choice([1, 2, 3, 15, 17, 33], 2).tolist()
    extra = rng.integers(stride).tolist()
    layer = [
        dp.Convolution(out, *kernel, *stride, *padding),
        dp.ConvolutionTranspose(out, *kernel, *stride, *padding, output_padding=extra),
        dp.MaxPool(kernel, stride, padding),
    ][seed % 3]
    x = rng.normal(size=(rng.integers(1, 9), channels, *rng.integers(5, 12, 2)))
    compare(layer, x, backend_for(device, True), "float64")


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("layer", [dp.MaxPool(3, 2, 1), dp.GlobalMaxPool()], ids=repr)
def test_a_tie_in_a_pool_goes_where_pytorch_sends_it(layer, fuse, device):
    x = np.random.default_rng(0).integers(-2, 1, size=(3, 4, 6, 5)).astype(float)
    compare(layer, x, backend_for(device, fuse), "float64")


def test_a_pytorch_sequential_loads_and_gives_the_same_outputs(device):
    torch.manual_seed(0)
    theirs = nn.Sequential(
        *(nn.Conv2d(3, 9, (3, 5), (1, 2), (1, 0)), nn.ReLU(), nn.LocalResponseNorm(3, 0.5)),
        *(nn.MaxPool2d(2), nn.ConvTranspose2d(9, 4, 3, 2, 1, 1), nn.Tanh(), nn.AvgPool2d(3, 2)),
        *(nn.Flatten(), nn.Linear(60, 12), nn.Unflatten(1, (2, 2, 3)), nn.Conv2d(2, 5, 2)),
    )
    ours = dp.PCN(
        *(dp.Convolution(9, 3, 5, 1, 2, 1, 0), dp.ReLU(), dp.LocalResponseNorm(3, 0.5)),
        *(dp.MaxPool(2), dp.ConvolutionTranspose(4, 3, 3, 2, 2, 1, 1, output_padding=1)),
        *(dp.TanH(), dp.AvgPool(3, 2), dp.Flatten(), dp.Linear(60, 12), dp.Reshape(2, 2, 3)),
        dp.Convolution(5, 2, 2),
        input_shape=(3, 13, 19),
        device=device,
    )
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(5, 3, 13, 19)
    assert_close(ours.predict(x), theirs(x).detach(), TOLERANCE["float32"])


def test_a_layer_of_ones_own_can_convolve_with_a_fixed_kernel(device):
    edges = dp.Function(lambda x: images.conv2d(x, [[[[-1, 1]]]]))
    x = np.random.default_rng(0).normal(size=(2, 1, 3, 4))
    net = dp.PCN(edges, input_shape=(1, 3, 4), dtype="float64", device=device)
    assert_close(net.predict(x), np.diff(x))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (lambda: dp.Convolution(0, 3, 3), None, "Convolution's out_channels must be a whole"),
        (lambda: dp.Convolution(4, 3, 3, pad_w=-1), None, "pad_w must be a whole number"),
        (lambda: dp.Convolution(4, 3, 3), (784,), r"put Reshape\(channels, height, width\)"),
        (lambda: dp.Convolution(4, 3, 5), (1, 9, 4), r"\(3, 5\) does not fit .* \(9, 4\)"),
        (lambda: dp.ConvolutionTranspose(4, 3, 3, output_padding=1), (1, 4, 4), "less than the"),
        (lambda: dp.ConvolutionTranspose(4, 1, 1, pad_h=2), (1, 4, 4), "crops the whole output"),
        (lambda: dp.MaxPool((2, 2, 2)), None, r"one number or \(height, width\)"),
        (lambda: dp.MaxPool(2, padding=2), (1, 4, 4), "at most half"),
        (lambda: dp.AvgPool(2, stride=0), None, "AvgPool's stride must be a whole number"),
        (lambda: dp.GlobalMaxPool(), (5,), "takes images"),
        (lambda: dp.LocalResponseNorm(3, k=0), None, "k must be above 0"),
        (lambda: dp.Reshape(), None, "one sample's shape"),
        (lambda: dp.Reshape(3, 4), (10,), r"Reshape\(3, 4\).* size 10"),
        (lambda: dp.Function(lambda x: images.conv2d(x, np.ones((2, 2)))), (3, 4, 4), "convolve"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        dp.PCN(layer(), input_shape=shape)
