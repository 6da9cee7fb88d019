"""The benchmarks' peers do Deepity's work, and the race is run as the manual says."""

from dataclasses import replace

import pytest

from benchmarks import report
from benchmarks.contenders import ours, torch_by_hand
from benchmarks.environments import OURS, PEERS
from benchmarks.layered_cases import FIXED, Layered
from benchmarks.race import Field, Timing

SHRUNKEN = [
    replace(FIXED["alm"], widths=(20, 8, 8, 8, 3), batch=4, steps=10),
    replace(
        FIXED["resnet10"], sizes={"classes": 3, "widths": (4,)}, shape=(3, 4, 4), batch=4, steps=3
    ),
    replace(FIXED["convlstm"], shape=(3, 4, 4), batch=2, steps=3),
    Layered(
        "tokens", "transformer", {"classes": 7, "width": 8, "heads": 2, "blocks": 1}, (4,), 3, 4
    ),
    Layered(
        "ep", "mlp", {"classes": 4, "widths": (9, 7)}, (6,), 5, 6, rule="ep", solver="nesterov"
    ),
]


@pytest.mark.parametrize("case", SHRUNKEN, ids=lambda case: case.name)
def test_the_peers_settle_and_learn_as_deepity_does(case):
    steps = ours.prepare(case), torch_by_hand.prepare(case)
    (first, _, last), (peer_first, _, peer_last) = ([step() for _ in range(3)] for step in steps)
    assert peer_first == pytest.approx(first, rel=1e-5)
    assert peer_first - peer_last == pytest.approx(first - last, rel=1e-2)


def turns_taken(monkeypatch, seconds, energies):
    turns = dict.fromkeys(seconds, 0)

    def ask(field, contender, request):
        if not isinstance(request, float):
            return {"first": 1, "energy": energies[contender.label]}
        turns[contender.label] += 1
        return {"seconds": seconds[contender.label], "memory": 0}

    monkeypatch.setattr(Field, "_ask", ask)
    Field([OURS, PEERS["jax_by_hand"], PEERS["torch_by_hand"]]).race(FIXED["sine"], 5, 0.1)
    return turns


def test_only_a_peer_is_outclassed_and_other_work_is_refused(monkeypatch):
    seconds = {"Deepity": 10, "JAX": 1, "PyTorch": 4}
    energies = dict.fromkeys(seconds, 1.0)
    assert turns_taken(monkeypatch, seconds, energies) == {"Deepity": 5, "JAX": 5, "PyTorch": 1}
    with pytest.raises(SystemExit, match=r"sine: JAX gets 1\.01, not 1\.0"):
        turns_taken(monkeypatch, seconds, energies | {"JAX": 1.01})


def test_rows_are_kept_by_instruction_set_and_for_one_processor(monkeypatch, tmp_path):
    for folder in ("results", "images"):
        (tmp_path / "docs" / folder).mkdir(parents=True)
    monkeypatch.setattr(report, "ROOT", tmp_path)
    monkeypatch.setattr(report.processor, "instruction_set", lambda: "avx2")
    row = report.Row(FIXED["sine"], {"Deepity": Timing(1, 1, 1, 1), "JAX": Timing(4, 1, 1, 1)})
    report.publish(report.page([row], 1e9, None), [row], drawn=False)
    assert "| **4.00** | 3 |" in (tmp_path / "docs/results/fixed-avx2.md").read_text("utf-8")
    assert report.saved_rows() == {"sine": row}

    monkeypatch.setattr(report.processor, "description", lambda: "another")
    with pytest.raises(SystemExit, match="from another processor"):
        report.saved_rows()
    monkeypatch.setattr(report.processor, "instruction_set", lambda: "avx512")
    assert report.saved_rows() == {}
