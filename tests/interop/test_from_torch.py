import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import deepity as dp
from tests.support.compare import assert_close, assert_identical


class Module(nn.Module):
    """`f(self, *inputs)`, with these parts."""

    def __init__(self, f, **parts):
        super().__init__()
        self.f = f
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.f(self, *inputs)


def residual(m, x):
    out = m.body(x)
    out += x
    return F.relu(out, inplace=True)


def mobile():
    body = nn.Sequential(
        *(nn.Conv2d(5, 10, 1, bias=False), nn.BatchNorm2d(10), nn.ReLU6(inplace=True)),
        *(nn.Conv2d(10, 10, 3, padding=1, groups=10, bias=False), nn.Hardswish()),
        Module(
            lambda m, x: x * F.hardsigmoid(m.gate(x.mean((2, 3), keepdim=True))),
            gate=nn.Conv2d(10, 10, 1),
        ),
        nn.Conv2d(10, 5, 2, padding="same", padding_mode="reflect"),
    )
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3)
    return nn.Sequential(nn.Conv2d(3, 5, 3, 2), Module(residual, body=body), *head), torch.randn(
        4, 3, 9, 7
    )


def unet():
    def forward(m, x):
        top = m.down(x).tanh()
        low = m.middle(F.max_pool2d(top, 2))
        return m.last(
            torch.cat([top, m.up(low), F.interpolate(low, scale_factor=2, mode="bilinear")], dim=1)
        )

    parts = {"down": nn.Conv2d(1, 3, 3, padding=1), "up": nn.ConvTranspose2d(4, 2, 2, 2)}
    middle = nn.Sequential(nn.Conv2d(3, 4, 3, padding=2, dilation=2), nn.GroupNorm(2, 4), nn.ELU())
    return Module(forward, **parts, middle=middle, last=nn.Conv2d(9, 2, 1)), torch.randn(2, 1, 4, 6)


def encoder():
    layer = nn.TransformerEncoderLayer(6, 2, 7, 0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(3, 5, 6)


def language_model():
    def forward(m, tokens):
        x = m.embed(tokens) + m.place(torch.arange(tokens.size(1)))
        batch, length, width = x.shape
        q, k, v = (y.view(batch, length, 2, -1).transpose(1, 2) for y in m.qkv(x).chunk(3, -1))
        scores = (q @ k.transpose(-2, -1) / 2).masked_fill(m.later == 1, float("-inf"))
        y = scores.softmax(-1) @ v + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + y.permute(0, 2, 1, 3).reshape(batch, length, width)
        mask = nn.Transformer.generate_square_subsequent_mask(length, dtype=x.dtype)
        return m.head(m.norm(x + m.attend(x, x, x, attn_mask=mask)[0]))

    parts = {"embed": nn.Embedding(7, 6, 0), "place": nn.Embedding(9, 6), "qkv": nn.Linear(6, 18)}
    attend = nn.MultiheadAttention(6, 3, bias=False, batch_first=True)
    m = Module(
        forward, **parts, attend=attend, norm=nn.RMSNorm(6, 1e-3), head=nn.Linear(6, 7, False)
    )
    m.head.weight, m.unused = m.embed.weight, nn.Linear(2, 2)
    m.register_buffer("later", torch.ones(5, 5).triu(1))
    return m, torch.randint(7, (4, 5))


def class_token():
    def forward(m, x):
        x = m.patches(x).flatten(2).mT
        return m.head(F.gelu(torch.cat([m.token.expand(len(x), -1, -1), x], 1)).mean(1) - x[:, 0])

    parts = {"patches": nn.Conv1d(2, 5, 3, 2), "token": nn.Parameter(torch.randn(1, 1, 5))}
    return Module(forward, **parts, head=nn.Linear(5, 2)), torch.randn(1, 2, 9)


@pytest.mark.parametrize("build", [mobile, unet, encoder, language_model, class_token])
def test_a_module_gives_its_outputs_and_gradients_then_trains_and_goes_back(build, tmp_path):
    torch.manual_seed(0)
    module, x = build()
    net = dp.from_torch(module, x, dtype="float64", fuse=False, inference_rate=0.01)
    module, x = module.double(), x.double() if x.is_floating_point() else x
    assert_close(net.predict(x), module.eval()(x).detach(), 1e-7)
    y = module.train()(x)
    target = torch.randn_like(y)
    ((y - target).square().sum() / (2 * len(x))).backward()
    expected = {key: p.grad for key, p in module.named_parameters() if p.grad is not None}
    assert_close(net.gradients(x, target, rule="backprop"), expected, 1e-6)

    net.train_step(x, target)
    net.save(tmp_path / "net")
    loaded = dp.load(tmp_path / "net")
    assert_identical(loaded.state_dict(), net.state_dict())
    module.load_state_dict({key: torch.tensor(w) for key, w in loaded.state_dict().items()})
    assert_close(loaded.predict(x), module.eval()(x).detach(), 1e-7)


def test_states_follow_the_blocks_or_the_names_given():
    module, x = unet()
    assert dp.from_torch(module, x).wiring.states == ["input", "down", "middle", "up", "output"]
    net = dp.from_torch(module, x, ["middle.1"], dp.FeedbackTree)
    assert net.wiring.states == ["input", "middle.1", "output"]
    with pytest.raises(ValueError, match=r"Unknown submodule 'midle'\. Did you mean 'middle'"):
        dp.from_torch(module, x, ["midle"])


def test_several_inputs_and_outputs():
    module = Module(lambda m, a, b: {"less": m.own(a) - b, "more": a / 2}, own=nn.Linear(3, 3))
    a, b = torch.randn(2, 4, 3)
    expected = {key: x.detach() for key, x in module(a, b).items()}
    assert_close(dp.from_torch(module, (a, b)).predict({"input0": a, "input1": b}), expected, 1e-5)


@pytest.mark.parametrize("training", [False, True])
def test_the_modules_mode_and_frozen_weights_are_kept(training):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    module[0].requires_grad_(False)
    x, before = torch.randn(9, 3), {key: w.clone() for key, w in module.state_dict().items()}
    net = dp.from_torch(module.train(training), x, learning_rate=0.0, inference_rate=0.001)
    assert_identical(dict(module.state_dict()), before)
    assert (net.train_step(x, x[:, :2]) != net.train_step(x, x[:, :2])) == training
    for _ in range(2):
        module(x)
    assert_close(net.state_dict(), dict(module.state_dict()), 1e-5)
    assert "0.weight" not in net.gradients(x, x[:, :2])


def changing_a_view(_, x):
    y = x * 2
    y[:, :1].add_(1)
    return y


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda _, x: x.cumsum(1), r"cumsum in submodule '1' \(Module\)"),
        (lambda _, x: x - x.mean(0), "mean in submodule '1'.* would mix the rows"),
        (lambda _, x: x if x[:, 0].sum(-1) > 0 else -x, "in submodule '1'"),
        (lambda _, x: x * len(x.tolist()), "tolist in submodule '1'"),
        (lambda _, x: x.half().float(), "half in submodule '1'"),
        (lambda _, x: x.long() * 1.0, "turns torch.float32 into torch.int64"),
        (lambda _, x: F.max_pool2d(x[:, None, None], (1, 2), ceil_mode=True), "ceil_mode="),
        (lambda _, x: x / len(x), "is off by"),
        (changing_a_view, "is off by"),
    ],
)
def test_what_cannot_be_imported_exactly_is_refused(f, message):
    with pytest.raises(ValueError, match=message):
        dp.from_torch(nn.Sequential(nn.Linear(3, 3), Module(f)), torch.randn(4, 3))


def test_an_option_that_would_change_the_function_is_refused():
    with pytest.raises(ValueError, match="use_mu_pc_scaling changes what weights compute"):
        dp.from_torch(nn.Linear(3, 3), torch.randn(4, 3), use_mu_pc_scaling=True)


def test_a_float64_module_keeps_its_precision():
    module, x = nn.Linear(3, 2).double(), torch.randn(4, 3).double()
    found = dp.from_torch(module, x, fuse=False).predict(x)
    torch.testing.assert_close(torch.tensor(found), module(x), rtol=0, atol=1e-14)
    assert dp.from_torch(module, x, dtype="float32", fuse=False).dtype == "float32"
    assert dp.from_torch(module.float(), x, fuse=False).dtype == "float32"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_part_of_a_file_loads_in_any_float_type(dtype, tmp_path):
    theirs = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 9, False), nn.Linear(9, 1, False)).to(
        dtype
    )
    save_file(theirs.state_dict(), tmp_path / "weights")
    net = dp.PCN(dp.Linear(3, 4), dp.Linear(4, 2)).configure(seed=0)
    before = net.state_dict()
    with pytest.raises(ValueError, match=r"2\.weight"):
        net.load_state_dict(tmp_path / "weights")
    missing, unexpected = net.load_state_dict(tmp_path / "weights", strict=False)
    assert (missing, sorted(unexpected)) == (["1.weight", "1.bias"], ["1.weight", "2.weight"])
    loaded = {f"0.{key}": x.float() for key, x in theirs[0].state_dict().items()}
    assert_identical(net.state_dict(), before | loaded)


def test_importing_deepity_does_not_import_torch():
    code = "import deepity, sys; deepity.from_torch; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
