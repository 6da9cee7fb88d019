"""Cut recorded calls into a graph: edges that each read one value, and nodes where values meet."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from deepity.compiler.trace.tensor import Shape
from deepity.graphs.graph import Graph
from deepity.layers.imported import Call, Imported, Weight, values_read


def calls_behind(
    calls: Sequence[Call], wanted: Iterable[str], known: Collection[str] = ()
) -> list[Call]:
    """Those that compute the wanted values from the known ones, in order."""
    needed, found = set(wanted), []
    for call in reversed(calls):
        if call[0] in needed and call[0] not in known:
            found.append(call)
            needed.update(values_read(call))
    return found[::-1]


def graph_of(
    calls: Sequence[Call],
    shapes: Mapping[str, Shape],
    weights: Mapping[str, Weight],
    inputs: Sequence[str],
    states: Mapping[str, str],
) -> Graph:
    """`states` names the node that each of some values is."""
    graph, nodes = Graph(), {name: name for name in inputs}
    origins = {name: name for name in inputs}  # the node's value from which each value follows
    used = {name for call in calls for name in values_read(call)}
    # The first edge keeps the weights that nothing reads, so that the state_dict is whole.
    spare = [(keys, shape, False) for x, (keys, shape, _) in weights.items() if x not in used]

    def connect(value: str, target: str, known: Collection[str]) -> None:
        own, source = calls_behind(calls, [value], known), nodes[origins[value]]
        read = dict.fromkeys(name for call in own for name in values_read(call))
        held = (*(weights[name] for name in read if name in weights), *spare)
        spare.clear()
        name = unused_name(f"{source}->{target}", graph.edges)
        graph.connect(source, target, Imported((origins[value],), tuple(own), held), name=name)

    for name in inputs:
        graph.node(name, shapes[name])
    for call in calls:
        value, read = call[0], values_read(call)
        sources = {origins[name] for name in read if name in origins}
        if len(sources) > 1:
            node = states.get(value, value)
            graph.node(node, shapes[value], _merge(call, read, origins), state=value in states)
            for name in read:
                connect(name, node, nodes)
            nodes[value], origins[value] = node, value
        elif sources:
            origins[value] = sources.pop()
            if value in states:
                graph.node(states[value], shapes[value])
                connect(value, states[value], nodes)
                nodes[value], origins[value] = states[value], value
    return graph


def unused_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}#{number}" for number in range(2, len(taken) + 2))
    return next(x for x in (name, *numbered) if x not in taken)


def _merge(call: Call, read: list[str], origins: Collection[str]) -> Imported:
    """A node merges its edges two at a time."""
    name, function, args, keywords = call
    if all(x in origins for x in read):
        if function == "cat" and len(args[0]) == 1 + len(read):
            both = "tuple", ("value", "a"), ("value", "b")
            return Imported(("a", "b"), ((name, function, (both, *args[1:]), keywords),))
        if len(read) == 2:
            return Imported(tuple(read), (call,))
    raise ValueError(
        f"Cannot import {function} in {name.rpartition(':')[0] or 'the module'!r}: it takes more "
        "than two values, from different states. Choose states= that do not come between them."
    )
