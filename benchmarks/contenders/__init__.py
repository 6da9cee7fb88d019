"""The contenders, each runnable in an environment of its own.

A contender's `prepare(case)` gives a function that makes the case's call, waits for it, and returns
a number to compare: the energy averaged over the batch, or else the mean square of the result.
"""

from benchmarks.layered_cases import Layered


def written_by_hand(case, library, layer_library, *settings):
    """The form that suits the case. Each is written once, for JAX and PyTorch alike."""
    from benchmarks.contenders import by_hand, stacked, through_time

    if isinstance(case, Layered):
        from benchmarks.contenders import layered  # which alone imports Deepity

        return layered.prepare(case, layer_library(*settings))
    form = {"through_time": through_time, "alm": stacked}.get(case.rule, by_hand)
    return form.prepare(case, library(case.activation, *settings))
