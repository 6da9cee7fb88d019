"""Time contenders on a case, taking turns so that they share the machine's moods."""

import json
import math
import pickle
import signal
import statistics
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.environments import MIXED, OURS

OUTCLASSED = 3  # a peer this many times as slow as another takes no more turns
LAST_START = 10  # seconds of turns, after which a heavy case starts no further round
RANDOM_DRAWS = ("random", "direct", "noise")  # rules whose energy depends on each one's own draws


@dataclass(frozen=True)
class Timing:
    seconds: float
    first: float
    energy: float
    memory: int


class Field(ExitStack):
    """The contenders' processes. Each is stopped between its turns, since idle threads may spin."""

    def __init__(self, contenders):
        super().__init__()
        self.contenders, self.processes = contenders, {}

    def race(self, case, rounds, seconds):
        """Each contender's timing by label, leaving out any that cannot run the case."""
        versions = {x: own for x in self.contenders if (own := x.version(case))}
        expected = {
            x: self._ask(OURS, replace(own, steps=own.steps - x.lag))["energy"]
            for x, own in versions.items()
            if own is not case
        }
        if expected:  # so that those models do not count in its memory
            self.processes.pop(OURS).kill()
        openings = {x: self._ask(x, own) for x, own in versions.items()}
        for x, opening in openings.items() if OURS in openings else ():
            _check_same_work(case, x, opening["energy"], expected.get(x, openings[OURS]["energy"]))

        turns, running, began = {x: [] for x in versions}, list(versions), time.perf_counter()
        for _ in range(rounds):
            for x in running:
                turns[x].append(self._ask(x, float(seconds)))
            medians = {x: statistics.median(t["seconds"] for t in turns[x]) for x in turns}
            peers = {x: t for x, t in medians.items() if x not in (OURS, MIXED)}
            limit = OUTCLASSED * min(peers.values(), default=0)
            running = [x for x in running if peers.get(x, 0) <= limit]
            if time.perf_counter() - began > LAST_START:
                break
        return {
            x.label: Timing(medians[x], memory=turns[x][-1]["memory"], **openings[x]) for x in turns
        }

    def _ask(self, contender, request):
        process = self.processes.get(contender) or self._started(contender)
        process.send_signal(signal.SIGCONT)
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        if not (line := process.stdout.readline()):
            raise RuntimeError(f"{contender.label} failed; its error is above.")
        process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def _started(self, contender):
        command = [
            contender.python(),
            "-P",
            Path(__file__).with_name("worker.py"),
            contender.module,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(
            subprocess.Popen(command, env=contender.environment(), **pipes)
        )
        self.callback(process.kill)
        self.processes[contender] = process
        return process


def _check_same_work(case, contender, energy, expected):
    # Over an epoch, Deepity's first layers learn from errors that the peers round away.
    is_rougher = contender is MIXED or case.call == "fit"
    tolerance = 0.25 if case.rule in RANDOM_DRAWS else 1e-2 if is_rougher else 1e-3
    if not math.isclose(energy, expected, rel_tol=tolerance):
        raise SystemExit(f"{case.name}: {contender.label} gets {energy}, not {expected}.")
