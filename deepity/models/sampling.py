"""Writing with a language model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.errors import listed, real_number, whole_number
from deepity.networks.network import Network
from deepity.rules.energies import CrossEntropy
from deepity.rules.terms import terms_of
from deepity.runtime.samples import real_array


def sample_text(
    net: Network[Any],
    prompt: str | Sequence[str] | Sequence[int] | NDArray[Any],
    count: int = 200,
    temperature: float = 1.0,
    seed: int | None = None,
) -> Any:
    """The prompt, and `count` more tokens, each drawn from the network's prediction of the next.

    Characters and words are numbered by `net.classes`, which `fit` takes from `TextWindows`. The
    result is a string, a list of words or an array of numbers, as the prompt is. The logits are
    divided by `temperature`, and at 0 the likeliest token is taken. The network sees as many of
    the latest tokens as its `input_shape` holds.
    """
    count, temperature = whole_number("count", count, 0), real_number("temperature", temperature)
    rng = np.random.default_rng(None if seed is None else whole_number("seed", seed, least=0))
    if not len(prompt):
        raise ValueError("The prompt is empty. Give at least one token, such as a newline.")
    names = _names(net, prompt)
    tokens = [names.index(x) for x in prompt] if names else real_array("prompt", prompt).tolist()
    if np.ndim(tokens) != 1:
        raise ValueError(f"The prompt must be one row of tokens, not of shape {np.shape(tokens)}.")
    predictor = _Predictor(net)
    for _ in range(count):
        chances = predictor(tokens).astype(np.float64)[: len(names) or None]
        if temperature:
            chances = (chances / chances.max()) ** (1 / temperature)
            tokens.append(rng.choice(len(chances), p=chances / chances.sum()))
        else:
            tokens.append(chances.argmax())
    if not names:
        return np.array(tokens, np.int64)
    written = [names[token] for token in tokens]
    return "".join(written) if isinstance(prompt, str) else written


def _names(net: Network[Any], prompt: Any) -> Sequence[str]:
    if not isinstance(prompt[0], str):
        return ()
    if not net.classes:
        raise ValueError(
            "This network does not know the names of its tokens. Set net.classes to the "
            "vocabulary, or give the prompt as numbers."
        )
    if unknown := sorted({*prompt} - {*net.classes}):
        raise ValueError(f"The vocabulary lacks {listed(unknown)}.")
    return net.classes


class _Predictor:
    """Gives the next token's probabilities.

    Each length would compile anew, so a short window is padded for as long as two different
    paddings give the same answer, as they do in a causal model.
    """

    def __init__(self, net: Any) -> None:
        wiring = net.wiring
        ends = [wiring.shapes[name] for name in (*wiring.inputs, *wiring.outputs)]
        terms = terms_of(wiring, net.options.use_cross_entropy)
        scored = {x.node for x in terms if isinstance(x.energy, CrossEntropy)}
        is_shaped = len(ends) == 2 and len(ends[0]) == 1 and ends[1][:-1] in ((), ends[0])
        if not is_shaped or scored.isdisjoint(wiring.outputs):
            raise ValueError(
                "sample_text needs a network from (tokens,) to (tokens, classes) or (classes,), "
                "with use_cross_entropy=True."
            )
        self.net, (self.length,), self.may_pad = net, ends[0], len(ends[1]) == 2

    def __call__(self, tokens: list[Any]) -> Any:
        recent = tokens[-self.length :]
        if self.may_pad and (missing := self.length - len(recent)):
            padded = [recent + [filler] * missing for filler in (0, 1)]
            one, other = self.net.predict(np.array(padded))[:, len(recent) - 1]
            self.may_pad = np.array_equal(one, other)
            if self.may_pad:
                return one
        chances = self.net.predict(np.array([recent]))[0]
        return chances[-1] if chances.ndim == 2 else chances
