"""Runs one contender. It is sent a case to call once, and then some seconds to time it for."""

import importlib
import json
import os
import pickle
import resource
import statistics
import sys
import time
from pathlib import Path


def opening(step):
    began = time.perf_counter()
    energy = step()
    reply = {"first": time.perf_counter() - began, "energy": energy}
    getattr(step, "after_first", lambda: None)()
    return reply


def turn(step, seconds):
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": statistics.median(times), "memory": peak}


def main(name):
    # Some peers print from native code, so replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    contender, step = importlib.import_module(f"benchmarks.contenders.{name}"), None
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(True)  # as XLA and Deepity do, before it has started any thread
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        if isinstance(request, float):
            reply = turn(step, request)
        else:
            reply = opening(step := contender.prepare(request))
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    # Last on the path, so that in pydeepity's environment `deepity` is pydeepity.
    sys.path.append(str(Path(__file__).parent.parent))
    main(sys.argv[1])
