"""Train a transformer on Tiny Shakespeare by predictive coding, and let it write."""

import argparse

import numpy as np

import deepity as dp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rule", choices=("pc", "backprop"), default="pc")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--characters", type=int, help="train on only this many")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--prompt", default="ROMEO:\n")
parser.add_argument("--temperature", type=float, default=0.8)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

train, validation, _ = dp.datasets.tiny_shakespeare()
vocabulary, context = sorted(set(train)), arguments.context
train, validation = (
    dp.datasets.TextWindows(text[: arguments.characters], context, vocabulary=vocabulary)
    for text in (train, validation)
)

net = dp.PCN(dp.models.transformer(len(vocabulary)), input_shape=context, device=arguments.device)
net.configure(rule=arguments.rule, use_cross_entropy=True, learning_rate=0.005, seed=0)
history = net.fit(
    train,
    epochs=arguments.epochs,
    steps=5,
    batch_size=16,
    validation=validation,
    lr_schedule=dp.CosineDecay(warmup=0.05),
)
print(f"Validation perplexity: {history['val_perplexity'][-1]:.2f}")

rng, tokens = np.random.default_rng(0), list(train.encode(arguments.prompt))
for _ in range(300):
    recent = tokens[-context:]
    # Attention is causal, so the zeros that fill the window change nothing before them.
    chances = net.predict(np.pad(recent, (0, context - len(recent))))[len(recent) - 1]
    chances = (chances.astype(float) / chances.max()) ** (1 / arguments.temperature)
    tokens.append(rng.choice(len(vocabulary), p=chances / chances.sum()))
print(train.decode(tokens))
