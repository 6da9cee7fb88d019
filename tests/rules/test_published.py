"""Each rule, solver and constraint against its equations in PyTorch, or a known answer."""

import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso

import deepity as dp
from deepity import ops
from tests.support.compare import assert_close

X, LABELS = np.random.default_rng(0).normal(size=(6, 5)), np.array([0, 1, 2, 3, 4, 0])
Y, DEPTH, RATE, STEPS = np.eye(5)[LABELS], 4, 0.1, 7


def tower(depth=DEPTH, schedule="tree", device="cpu", **options):
    layers = [x for _ in range(depth) for x in (dp.TanH(), dp.Linear(5, 5))][1:]
    net = dp.PCN(layers, schedule=schedule, device=device, dtype="float64")
    return net.configure(seed=0, **options)


class Reference:
    """State 0 is the input, and layer k predicts state k."""

    def __init__(self, net):
        self.is_chain = net.schedule.name == "chain"
        self.weights = {k: torch.tensor(w, requires_grad=True) for k, w in net.state_dict().items()}
        self.forward = [torch.tensor(X)]
        for k in range(1, DEPTH + 1):
            self.forward.append(self.drive(self.forward, k).detach())
        self.start = [*self.forward[:-1], torch.tensor(Y)]

    def drive(self, z, k):
        weight, bias = (self.weights[f"{2 * k - 2}.{name}"] for name in ("weight", "bias"))
        return (z[k - 1].tanh() if k > 1 else z[0]) @ weight.T + bias

    def errors(self, z):
        return {k: z[k] - self.drive(z, k) for k in range(1, DEPTH + 1)}

    def energy(self, z):
        return sum((e**2).sum() / 2 for e in self.errors(z).values())

    def pull(self, energy, z, k):
        z = [x.detach().requires_grad_() for x in z]
        return -torch.autograd.grad(energy(z), z[k])[0]

    def step(self, energy, z, move=lambda k, d: RATE * d, last=DEPTH - 1, ahead=lambda k: 0):
        new = list(z)
        probe = [x + ahead(k) for k, x in enumerate(z)]
        for k in range(1, last + 1):
            new[k] = z[k] + move(k, self.pull(energy, probe, k))
            if self.is_chain:
                probe[k] = new[k] + ahead(k)
        return new

    def settle(self, energy, z, **how):
        for _ in range(STEPS):
            z = self.step(energy, z, **how)
        return z

    def gradients(self, total):
        slopes = torch.autograd.grad(total / len(X), list(self.weights.values()))
        return dict(zip(self.weights, slopes, strict=True))


def assert_gives(net, expected):
    assert_close(net.gradients(X, Y, STEPS), expected, 1e-10)


def test_the_augmented_lagrangian(schedule, device):
    net = tower(DEPTH, schedule, device, rule=dp.AugmentedLagrangian(1.5, 0.7), inference_rate=RATE)
    ref, lam = Reference(net), dict.fromkeys(range(1, DEPTH), 0)

    def energy(z):
        e = ref.errors(z)
        return (
            sum((0.75 * e[k] ** 2 + lam[k] * e[k]).sum() for k in lam) + (e[DEPTH] ** 2).sum() / 2
        )

    z = ref.start
    for step in range(STEPS):
        z = ref.step(energy, z)
        if step < STEPS - 1:
            lam = {k: x + 0.7 * ref.errors(z)[k].detach() for k, x in lam.items()}
    assert_gives(net, ref.gradients(energy(z)))


def test_on_a_linear_network_the_augmented_lagrangian_ends_at_backprop():
    net = dp.PCN([dp.Linear(5, 5) for _ in range(5)], dtype="float64").configure(seed=0, rule="alm")
    assert_close(net.gradients(X, Y, 20_000), net.gradients(X, Y, rule="backprop"), 1e-8)
    assert net.inference_rate > 0.1


def test_forward_updates_with_spiking_precision(schedule, device):
    def spike(node, step):
        return 1.0 if node == "output" else ops.where(step == DEPTH - int(node[1:]), 1, 0.001)

    net = tower(
        DEPTH, schedule, device, rule="forward_update", precision=spike, inference_rate=RATE
    )
    ref = Reference(net)
    z = ref.start
    for step in range(STEPS):
        size = {k: 1 if k in (DEPTH, DEPTH - step) else 0.001 for k in range(DEPTH + 1)}
        z = ref.step(
            lambda z, p=size: sum(p[k] * (e**2).sum() / 2 for k, e in ref.errors(z).items()), z
        )
    work = sum(
        -((z[k] - ref.forward[k]) * ref.drive(ref.forward, k)).sum() for k in range(1, DEPTH + 1)
    )
    assert_gives(net, ref.gradients(work))


@pytest.mark.parametrize("rule", ["fixed_prediction", "z_il"])
@pytest.mark.parametrize(("depth", "schedule"), [(2, "tree"), (6, "chain"), (128, "tree")])
def test_these_rules_are_backprop(rule, depth, schedule, device):
    net = tower(
        depth,
        schedule,
        device,
        rule=rule,
        use_cross_entropy=True,
        use_residual_connections=depth == 6,
    )
    assert_close(net.gradients(X, Y), net.gradients(X, Y, rule="backprop"), 1e-10)


def test_fixed_predictions_at_a_lower_rate_are_backprop_scaled_by_layer(schedule):
    net = tower(DEPTH, schedule, rule="fixed_prediction", inference_rate=0.3)
    chance = [math.comb(STEPS, n) * 0.3**n * 0.7 ** (STEPS - n) for n in range(STEPS + 1)]
    exact = net.gradients(X, Y, rule="backprop")
    assert_gives(net, {k: g * sum(chance[DEPTH - 1 - int(k[0]) // 2 :]) for k, g in exact.items()})


def skipping():
    graph = dp.Graph().node("x", 5).node("a", 5).node("b", 5).node("y", 5)
    for source, target in ("xa", "ab", "by", "ay"):
        graph.connect(source, target, dp.TanH(), dp.Linear(5, 5))
    return graph


def test_fixed_predictions_are_backprop_over_unequal_paths(schedule):
    net = dp.PCN(skipping(), inputs="x", outputs="y", schedule=schedule, dtype="float64")
    net.configure(seed=0, rule="fixed_prediction")
    assert_close(net.gradients(X, Y), net.gradients(X, Y, rule="backprop"), 1e-10)


@pytest.mark.parametrize("cross_entropy", [False, True])
@pytest.mark.parametrize("phases", ["centred", "one_sided", "random_sign"])
def test_equilibrium_propagation(phases, cross_entropy, schedule, device):
    rule = dp.EquilibriumPropagation(0.3, phases)
    net = tower(
        DEPTH, schedule, device, rule=rule, inference_rate=RATE, use_cross_entropy=cross_entropy
    )
    ref, y = Reference(net), torch.tensor(Y)

    def loss(z):
        return -(y * z[-1].log_softmax(1)).sum() if cross_entropy else ((z[-1] - y) ** 2).sum() / 2

    def phase(beta):
        z = ref.settle(lambda z: ref.energy(z) + beta * loss(z), ref.forward, last=DEPTH)
        return z, {key: x / beta for key, x in ref.gradients(ref.energy(z)).items()}

    (high, up), (low, down) = phase(0.3), phase(-0.3)
    if phases == "random_sign":
        # Each sample takes one sign or the other, so the output's bias is one of 64 mixtures.
        rows = [-ref.errors(z)[DEPTH].detach() / b for z, b in ((high, 0.3), (low, -0.3))]
        mixtures = [sum(rows[n >> i & 1][i] for i in range(6)).numpy() / 6 for n in range(64)]
        found = [net.gradients(X, Y, STEPS)["6.bias"] for _ in range(3)]
        distances = np.linalg.norm(np.array(found)[:, None] - mixtures, axis=-1)
        assert distances.min(1).max() < 1e-12
        assert len(set(distances.argmin(1))) == 3
    else:
        assert_gives(net, {k: (up[k] + down[k]) / 2 for k in up} if phases == "centred" else up)
    assert net.train_step(X, Y, STEPS) == pytest.approx(float(loss(ref.forward)) / 6)


def test_on_a_hopfield_energy_it_is_the_gradient_of_the_settled_loss():
    def hopfield(state, drive):
        return state * (state / 2 - drive)

    graph = dp.Graph().node("x", 5).node("h", 4, energy=hopfield, prox="nonnegative")
    graph.node("y", 5, energy=hopfield).connect("x", "h", dp.Linear(5, 4))
    net = dp.PCN(graph.connect("h", "y", dp.Linear(4, 5)), inputs="x", outputs="y", dtype="float64")
    net.configure(
        seed=0, rule=dp.EquilibriumPropagation(1e-4), inference_rate=0.5, dist="normal(0,0.2)"
    )
    gradients, weights = net.gradients(X, Y, 300), net.state_dict()
    direction = {k: np.random.default_rng(1).normal(size=w.shape) for k, w in weights.items()}
    losses = []
    for size in (1e-6, -1e-6):
        net.load_state_dict({key: w + size * direction[key] for key, w in weights.items()})
        losses.append(((net.predict(X, 300) - Y) ** 2).sum() / 12)
    slope = sum((gradients[key] * x).sum() for key, x in direction.items())
    assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


def test_monte_carlo_averages_the_last_steps(schedule, device):
    net = tower(DEPTH, schedule, device, rule=dp.MonteCarlo(3), inference_rate=RATE, noise=0.5)
    twin, ref = tower(DEPTH, schedule, device, inference_rate=RATE, noise=0.5), Reference(net)
    history = twin.settle({"input": X, "output": Y}, STEPS, record=True).history
    last = ([torch.tensor(x[-back]) for x in history.values()] for back in (1, 2, 3))
    assert_gives(net, ref.gradients(sum(map(ref.energy, last)) / 3))


def test_an_encoder_starts_the_states_and_learns_where_they_end():
    graph = dp.Graph().node("x", 5).node("z", 3, prior="gaussian")
    graph.connect("x", "z", dp.Linear(5, 3, False), weight=0)
    graph.connect("z", "x", dp.Linear(3, 5, False), feedback=True)
    net = dp.PCN(graph, inputs="x", dtype="float64").configure(
        seed=0, rule="hybrid", inference_rate=RATE
    )
    encoder, decoder = net.state_dict().values()
    z = X @ encoder.T
    for _ in range(STEPS):
        z = z + RATE * ((X - z @ decoder.T) @ decoder - z)
    expected = (X @ encoder.T - z).T @ X / 6, (z @ decoder.T - X).T @ z / 6
    assert_close(net.gradients(X, steps=STEPS), dict(zip(net.state_dict(), expected, strict=True)))


def test_nesterov(schedule, device):
    net = tower(DEPTH, schedule, device, solver="nesterov", inference_rate=RATE)
    ref, root = Reference(net), math.cos(math.pi / 7) / math.sin(math.pi / 14)
    momentum, velocity = (root - 1) / (root + 1), [0] * (DEPTH + 1)

    def move(k, pull):
        velocity[k] = momentum * velocity[k] + RATE * pull
        return velocity[k]

    z = ref.settle(ref.energy, ref.start, move=move, ahead=lambda k: momentum * velocity[k])
    assert_gives(net, ref.gradients(ref.energy(z)))
    clamp = {"input": X, "output": Y}
    quick, slow = (
        x.settle(clamp, tol=1e-7) for x in (net, tower(DEPTH, schedule, inference_rate=RATE))
    )
    assert quick.steps < slow.steps / 2
    assert_close(quick.states, slow.states, 1e-5)


def test_adam_on_the_states(device):
    net = tower(device=device, solver=dp.AdamSolver(eps=1e-4))
    ref = Reference(net)
    z = [x.clone().requires_grad_() for x in ref.start]
    adam = torch.optim.Adam(z[1:-1], 0.01, eps=1e-4)
    for _ in range(STEPS):
        adam.zero_grad()
        ref.energy(z).backward()
        adam.step()
    assert_gives(net, ref.gradients(ref.energy(z)))


@pytest.mark.parametrize("by_step", [False, True])
def test_rates_and_precisions_by_node(by_step, schedule, device):
    rates, precisions = {"h1": 0.3, "h2": 0.05, "h3": 0.1}, {"h2": 2.0, "output": 0.5}
    net = tower(DEPTH, schedule, device, precision=precisions)
    net.set_inference_rate((lambda node, step: rates[node] / (1 + step)) if by_step else rates)
    ref = Reference(net)

    def energy(z):
        return sum((0, 1, 2, 1, 0.5)[k] * (e**2).sum() / 2 for k, e in ref.errors(z).items())

    z = ref.start
    for step in range(STEPS):
        z = ref.step(energy, z, lambda k, d, n=1 + step * by_step: rates[f"h{k}"] / n * d)
    assert_gives(net, ref.gradients(energy(z)))
    settled = net.settle({"input": X, "output": Y}, STEPS, gradients=True)
    assert_close(settled.gradients, ref.gradients(energy(z)))
    assert_close(settled.pulls, {f"h{k}": ref.pull(energy, z, k) for k in (1, 2, 3)})


def test_sparse_codes_are_lassos(device):
    graph = dp.Graph().node("x", 5).node("code", 8, prox=dp.L1(0.3))
    graph.connect("code", "x", dp.Linear(8, 5, False, constraint="unit_columns"))
    net = dp.PCN(graph, inputs="x", dtype="float64", device=device).configure(seed=0)
    net.train_step(X, steps=30)
    (atoms,) = net.state_dict().values()
    assert_close(np.linalg.norm(atoms, axis=0), np.ones(8))
    settled = net.settle({"x": X}, 20_000, tol=1e-12)
    codes = Lasso(0.3 / 5, fit_intercept=False, tol=1e-14, max_iter=10**5).fit(atoms, X.T).coef_
    assert settled.converged.all()
    np.testing.assert_array_equal(settled.states["code"] == 0, codes == 0)
    assert_close(settled.states["code"], codes, 1e-8)
    assert_close(settled.energy, ((X - codes @ atoms.T) ** 2 / 2).sum(1) + 0.3 * abs(codes).sum(1))


@pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackChain])
def test_clipping_rates_by_edge_and_signs(kind, device, tmp_path):
    signs = np.array([1, 1, -1, -1, 0])
    graph = dp.Graph().node("x", 5).node("h", 5).node("y", 5).connect("x", "h", dp.Linear(5, 5))
    graph.connect("h", "y", dp.Linear(5, 5, constraint=dp.Sign(signs)))
    net = kind(graph, inputs="x", outputs="y", dtype="float64", device=device)
    net.configure(
        seed=0, optimizer="SGD", learning_rate=2, clip_norm=0.5, rate_scales={"x->h": 0.1}
    )
    net.save(tmp_path / "net")
    net = dp.load(tmp_path / "net", device)
    weights = {key: torch.tensor(w) for key, w in net.state_dict().items()}
    assert (weights["h->y.0.weight"] * torch.tensor(signs) >= 0).all()
    for key, gradient in net.gradients(X, Y).items():
        weights[key].grad = torch.tensor(gradient)
    assert torch.nn.utils.clip_grad_norm_(weights.values(), 0.5) > 1
    expected = {k: (w - (0.2 if k[0] == "x" else 2) * w.grad).numpy() for k, w in weights.items()}
    expected["h->y.0.weight"] *= expected["h->y.0.weight"] * signs >= 0
    net.train_step(X, Y)
    assert_close(net.state_dict(), expected)


def test_a_custom_gradient(device):
    spike = dp.Function(lambda x: ops.custom_gradient(x > 0, ops.sigmoid(4 * x)))
    net = dp.PCN(dp.Linear(5, 5, False), spike, dtype="float64", device=device).configure(seed=0)
    drive = X @ net.state_dict()["0.weight"].T
    slope = 4 / (2 + 2 * np.cosh(4 * drive))
    np.testing.assert_array_equal(net.predict(X), drive > 0)
    assert_close(net.gradients(X, Y)["0.weight"], (((drive > 0) - Y) * slope).T @ X / 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "alm", "use_epc": True}, "use_epc=True cannot be used with rule='alm'"),
        ({"rule": "ep", "nudge": 0.5}, "nudge=0.5 cannot be used with rule='ep'"),
        ({"rule": "z_il", "inference_rate": 0.5}, "inference_rate=0.5 cannot be used with"),
        ({"rule": "z_il", "solver": "adam"}, "solver='adam' cannot be used with rule='z_il'"),
        ({"rule": "z_il"}, "rule='z_il' needs the error to reach all that 'y' reads at one"),
        ({"rule": "forward_update", "feedback": "direct"}, "feedback='direct' cannot be used"),
        ({"rule": "hybrid"}, "needs an encoder"),
        ({"rule": "ahlm"}, "Did you mean 'alm'"),
        ({"solver": "adam", "use_momentum": True}, "which is a solver too"),
        ({"inference_rate": {"a": 0.1}}, "'b' settles in this call, so needs a rate"),
        ({"precision": {"c": 2}}, "Unknown state in precision 'c'"),
        ({"rate_scales": {"a->x": 2}}, "Unknown edge"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        dp.PCN(skipping(), inputs="x", outputs="y").configure(**options).train_step(X, Y)
