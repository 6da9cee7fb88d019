"""Train a transformer on Tiny Shakespeare by predictive coding, and let it write."""

import argparse

import deepity as dp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rule", choices=("pc", "backprop"), default="pc")
parser.add_argument("--stride", type=int, default=6, help="between windows: less trains longer")
parser.add_argument("--characters", type=int, help="use only this many")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--test", action="store_true", help="score the test part, not the validation")
parser.add_argument("--prompt", default="ROMEO:\n")
parser.add_argument("--temperature", type=float, default=0.8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

text, *held_out = dp.datasets.tiny_shakespeare()
vocabulary, context = sorted(set(text)), arguments.context
train, scored = (
    dp.datasets.TextWindows(part[: arguments.characters], context, stride, vocabulary=vocabulary)
    for part, stride in ((text, arguments.stride), (held_out[arguments.test], context))
)

net = dp.PCN(dp.models.transformer(len(vocabulary)), input_shape=context, device=arguments.device)
net.configure(
    rule=arguments.rule,
    use_cross_entropy=True,
    optimizer=dp.AdamW(beta2=0.99),
    learning_rate=0.01,
    lmbda=0.1,
    seed=arguments.seed,
)
history = net.fit(
    train, steps=5, batch_size=16, validation=scored, lr_schedule=dp.CosineDecay(warmup=0.05)
)
perplexity, seconds = history["val_perplexity"][-1], history["seconds"][-1]
print(
    f"{'Test' if arguments.test else 'Validation'} perplexity: {perplexity:.3f}, in {seconds:.0f} s"
)

print(dp.models.sample_text(net, arguments.prompt, 300, arguments.temperature, seed=0))
