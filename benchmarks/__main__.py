"""Time Deepity beside its peers, check that they do the same work, and print a table."""

import argparse

from benchmarks import processor, report
from benchmarks.environments import MIXED, OURS, PEERS
from benchmarks.layered_cases import FIXED
from benchmarks.peak import peak_flops
from benchmarks.race import Field
from benchmarks.random_cases import random_cases
from deepity.backends.cpu import CPUBackend

parser = argparse.ArgumentParser(description=__doc__)
which = parser.add_mutually_exclusive_group()
which.add_argument("--cases", nargs="+", choices=FIXED, help="default: all, written to docs/")
which.add_argument("--seed", type=int, help="time cases drawn from this seed instead")
parser.add_argument("--peers", nargs="+", choices=PEERS)
parser.add_argument("--write", action="store_true", help="with --cases, update their rows in docs/")
parser.add_argument("--isa", choices=processor.BEYOND, help="use no later instructions")
parser.add_argument("--rounds", type=int, help="default: 5, or 3 with --seed")
parser.add_argument("--seconds", type=float, help="of each turn; default: 0.3, or 0.1 with --seed")
arguments = parser.parse_args()

if arguments.isa:
    processor.hold_to(arguments.isa)
    if processor.instruction_set() != arguments.isa:
        parser.error(f"This processor has no {arguments.isa}. Leave out --isa.")
if arguments.write and not arguments.cases:
    parser.error("--write needs --cases. A whole run with every peer is always written.")
drawn = arguments.seed is not None
peers = arguments.peers or (["jax_by_hand", "torch_by_hand"] if drawn else PEERS)
has_mixed = CPUBackend().workspace("mixed").low_precision
contenders = [OURS, *[MIXED] * has_mixed, *(PEERS[x] for x in peers)]
rounds, seconds = (3, 0.1) if drawn else (5, 0.3)

# A fixed case has processes of its own, since their first calls and their memory are reported.
groups = [random_cases(arguments.seed)] if drawn else [[FIXED[x]] for x in arguments.cases or FIXED]
rows = report.saved_rows() if arguments.write else {}
for cases in groups:
    with Field(contenders) as field:
        for case in cases:
            timings = field.race(case, arguments.rounds or rounds, arguments.seconds or seconds)
            if timings.keys() <= {OURS.label, MIXED.label}:
                parser.error(f"None of these peers can run {case.name}.")
            row = rows[case.name] = report.Row(case, timings)
            print(f"{case.name}: {row.ratio():.2f} times {row.fastest_peer}", flush=True)

rows = list(rows.values()) if drawn else [rows[name] for name in FIXED if name in rows]
page = report.page(rows, peak_flops(), arguments.seed)
print(page)
if arguments.write or not (arguments.cases or arguments.peers):
    report.publish(page, rows, drawn)
