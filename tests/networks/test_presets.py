"""The named networks learn as they come."""

import pytest

import deepity as dp

(X, LABELS), TEST = dp.datasets.mnist_sample()
PRESETS = [getattr(dp, name) for name in dp.networks.presets.__all__]
ACTIVATIONS = dp.Sigmoid(), dp.TanH(), dp.ReLU(), dp.LeakyReLU(), dp.HardTanH(), dp.GeLU()
# These have SimplePCN's options and schedule, as a test below shows, so one activation will do.
ALIKE = dp.SequentialPCN, dp.SimpleConvolutionalPCN
LEARNERS = [
    pytest.param(preset, x, id=f"{preset.__name__}-{x!r}")
    for preset in PRESETS
    for x in ([dp.ReLU()] if preset in ALIKE else ACTIVATIONS)
]
RATES = {"learning_rate": 1e-6, "inference_rate": 0.1, "feedback_rate": 1e-4}


def layers(hidden, activation):
    return dp.Linear(784, hidden), activation, dp.Linear(hidden, 10)


@pytest.mark.parametrize(("preset", "activation"), LEARNERS)
def test_every_preset_learns_with_every_activation(preset, activation, device):
    net = preset(*layers(128, activation), input_shape=784, batch_size=32, device=device)
    net.configure(seed=0)

    def passed(net, history):
        return history["val_accuracy"][-1] > 0.88

    assert passed(net, net.fit(X, LABELS, 20, validation=TEST, callbacks=[passed], progress=False))


@pytest.mark.parametrize(
    ("preset", "schedule", "options"),
    [
        (dp.SequentialPCN, "tree", {}),
        (dp.SimplePCN, "tree", {}),
        (dp.GaussSeidelPCN, "chain", {"feedback": "random"}),
        (dp.DKPPCN, "tree", {"feedback": "direct"}),
        (dp.FullPCN, "tree", {"feedback": "direct"}),
        (dp.ConvolutionalPCN, "tree", {"precision_rate": 0.01}),
        (dp.SimpleConvolutionalPCN, "tree", {}),
    ],
)
def test_a_preset_is_pcn_with_other_defaults(preset, schedule, options):
    common = {"input_shape": 784, "batch_size": 8, "fuse": False}
    named = preset(*layers(5, dp.TanH()), **common).configure(seed=0)
    plain = dp.PCN(*layers(5, dp.TanH()), schedule=schedule, **common).configure(seed=0, **options)
    assert (named.options, named.schedule.name) == (plain.options, schedule)


def test_the_convolutional_presets_name_what_they_require():
    with pytest.raises(TypeError, match="batch_size"):
        dp.ConvolutionalPCN(dp.Convolution(2, 3, 3), input_shape=(1, 8, 8))
    with pytest.raises(TypeError, match="input_shape"):
        dp.SimpleConvolutionalPCN(dp.Convolution(2, 3, 3))


def test_the_calls_of_pydeepitys_examples_run(device):
    sigmoid, batch = layers(512, dp.Sigmoid()), (X[:250], LABELS[:250])
    net = dp.GaussSeidelPCN(*layers(128, dp.Sigmoid()), batch_size=250, device=device)
    net.configure(learning_rate=0.01, inference_rate=0.1, optimizer="ADAMW")
    energies = [net.train_step(*batch)]
    net = dp.DKPPCN(*sigmoid, batch_size=1000, device=device)
    net.configure(**RATES, lmbda=1e-2, optimizer="SGD", psi_optimizer="SGD")
    energies.append(net.train_step(*batch, inference_steps=1))
    net = dp.FullPCN(*sigmoid, batch_size=250, device=device)
    net.configure(**RATES, optimizer="ADAMW", use_ipc=True, use_momentum=True, momentum_beta=0.9)
    energies.append(net.train_step(*batch))
    net.set_use_ipc(False)
    net.set_use_epc(True)
    energies.append(net.train_step(*batch))
    assert all(0 < energy < 10 for energy in energies)
