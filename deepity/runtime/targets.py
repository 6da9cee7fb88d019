"""Naming what was wrong with a batch that a program has refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from deepity.rules.model import Model
from deepity.rules.targets import misfitting
from deepity.runtime.executor import Executor
from deepity.runtime.inputs import Batch, require_finite, sample_count


def require_usable(
    executor: Executor, model: Model[Any], batch: Batch, labels: Mapping[str, str]
) -> None:
    require_finite(batch, labels, executor.workspace.dtype)
    for term in (term for term in model.terms if term.energy.scores):
        for key in {f"clamp/{term.node}", f"frames/{term.node}"} & batch.keys():
            masks = (x for name, x in batch.items() if name.endswith(f"mask/{term.node}"))
            held, target = next(masks, 1) + 0 * batch[key], batch[key]
            given = {"target": target + 0 * held, "held": held}
            given = {name: x.reshape(-1, x.shape[-1]) for name, x in given.items()}
            sizes = {"batch": len(given["held"]), "steps": 0}
            # The batch's inputs say how many tokens there are.
            found = executor.run(model, (misfitting, term.node), batch | given | sizes)["misfits"]
            if len(bad := np.flatnonzero(executor.workspace.to_numpy(found))):
                raise ValueError(
                    f"Row {bad[0] % sample_count(batch)} of {labels.get(key, repr(term.node))} "
                    f"does not suit the energy of {term.node!r}, which scores {term.energy.scores}."
                )
