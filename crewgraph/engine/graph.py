"""A DAG of named jobs, in the form that the scheduler reads.

One linear pass orders and ranks the jobs. networkx takes longer to import than most graphs take to run, so it
is loaded only to explain a graph that the pass refuses, and for analysis.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import networkx as nx

MAX_JOBS = 1_000_000


class Graph:
    def __init__(self, needs: Mapping[str, Sequence[str]]) -> None:
        self.needs = needs
        self.names = list(needs)
        index = {name: at for at, name in enumerate(needs)}
        self.unmet = [len(before) for before in needs.values()]
        self.successors: list[list[int]] = [[] for _ in needs]
        for at, before in enumerate(needs.values()):
            for name in before:
                self.successors[index[name]].append(at)

        unmet = self.unmet.copy()
        self.order = [at for at, count in enumerate(unmet) if not count]
        for at in self.order:
            for successor in self.successors[at]:
                unmet[successor] -= 1
                if not unmet[successor]:
                    self.order.append(successor)

        self.remaining = [0] * len(needs)
        """For each job, the length of the longest path that follows it."""
        for at in reversed(self.order):
            for successor in self.successors[at]:
                self.remaining[at] = max(self.remaining[at], self.remaining[successor] + 1)

    def cycles(self) -> list[list[str]]:
        """One cycle from each knot of the graph, as a path that ends where it starts."""
        if len(self.order) == len(self.names):
            return []
        import networkx as nx

        graph = self.digraph()
        place = {name: at for at, name in enumerate(self.names)}
        cycles = []
        for knot in nx.strongly_connected_components(graph):
            first = min(knot, key=place.__getitem__)
            if len(knot) > 1 or graph.has_edge(first, first):
                edges = nx.find_cycle(graph.subgraph(knot), first)
                cycles.append([edge[0] for edge in edges] + [edges[0][0]])
        return sorted(cycles, key=lambda cycle: place[cycle[0]])

    def after(self, names: Iterable[str]) -> set[str]:
        """These jobs and all that depend on them."""
        import networkx as nx

        return {name for layer in nx.bfs_layers(self.digraph(), list(names)) for name in layer}

    def critical_path(self, seconds: Mapping[str, float]) -> list[str]:
        """The chain of jobs that took longest."""
        import networkx as nx

        graph: nx.DiGraph[str] = nx.DiGraph()
        graph.add_weighted_edges_from(
            (need, name, seconds.get(name, 0.0)) for name, needs in self.needs.items() for need in needs or [""]
        )
        return [name for name in nx.dag_longest_path(graph) if name]

    def digraph(self) -> nx.DiGraph[str]:
        import networkx as nx

        graph: nx.DiGraph[str] = nx.DiGraph()
        graph.add_nodes_from(self.names)
        graph.add_edges_from((need, name) for name, needs in self.needs.items() for need in needs)
        return graph
