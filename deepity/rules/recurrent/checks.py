"""What a feedback network cannot run, or would have to ignore."""

from __future__ import annotations

from collections.abc import Iterable

from deepity.errors import refuse
from deepity.graphs.wiring import Wiring
from deepity.rules.energies import Energy, Gaussian
from deepity.rules.terms import Term, terms_of


def check_wiring(wiring: Wiring) -> None:
    if not wiring.inputs or not wiring.outputs:
        raise ValueError("A feedback network needs both inputs= and outputs=.")
    for name in wiring.inputs:
        if name in wiring.outputs:
            raise ValueError(f"{name!r} is given as an input, so it cannot be an output too.")
        node = wiring.nodes[name]
        chosen = [x for x in node.dynamics if x != "noise_std="] + ["prior="] * (
            node.prior is not None
        )
        refuse(chosen, f"would do nothing on {name!r}, which is given as an input.")
    if wiring.is_new and not wiring.lesions:
        _check_nothing_is_ignored(wiring)


def check_links(wiring: Wiring, terms: Iterable[Term]) -> None:
    """An output's loss is taken before its softmax or sigmoid, and a cell's state has none."""
    for term in terms:
        name = term.node
        if has_link(term.energy):
            chosen = wiring.nodes[name].dynamics if name in wiring.outputs else []
            refuse(
                [x for x in chosen if x != "initial="]
                + [repr(wiring.cells.get(name))] * (name in wiring.cells),
                f"cannot act on {name!r} under {term.energy!r}. Give it a node of its own before.",
            )


def has_link(energy: Energy) -> bool:
    """Whether its prediction is a function of the drive, such as a softmax, and not the drive."""
    return type(energy).prediction is not Energy.prediction


def _check_nothing_is_ignored(wiring: Wiring) -> None:
    """Only outputs are scored, so elsewhere an energy or a weight must change the state."""
    for term in terms_of(wiring):
        name = term.node
        if name in wiring.outputs or not term.reads:
            continue
        is_given = name in wiring.inputs
        if term.energy != Gaussian() and (is_given or not has_link(term.energy)):
            raise ValueError(
                f"energy= on {name!r} would do nothing, since a feedback network scores only its "
                "outputs. Drop it, or make the node an output."
            )
        if term.weight != 1 and (is_given or len(wiring.errors_of(name)) == 1):
            raise ValueError(
                f"weight= on edge {wiring.edges_into(name, term.error)[0].name!r} would do "
                f"nothing: a feedback network uses it to average separate predictions of {name!r}, "
                "or to weigh an output's loss. To scale the signal, put Function(lambda x: "
                f"{term.weight:g} * x) on the edge."
            )
