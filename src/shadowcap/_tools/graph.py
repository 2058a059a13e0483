"""The graph of entry points and the operations they call, and capture policies for a subgraph of it."""

import glob
import json
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Final, Literal, NamedTuple

import shadowcap  # loads Policy and Rule lazily
from shadowcap._codec.decoder import decode
from shadowcap._codec.formatting import escape_unprintable
from shadowcap._errors import ShadowcapError
from shadowcap._journal.format import events
from shadowcap._journal.format.events import ARGUMENTS, FLAGS, KIND, RESULT, RUN, Event
from shadowcap._journal.reader import Journal, open_journal
from shadowcap._journal.write.payload_filter import OMITTED_PAYLOAD
from shadowcap._tools.run_summary import get_entry_name


class GraphNode(NamedTuple):
    """An entry point, a caller outside any run, an operation of a resource, or unrecorded I/O ("effect").

    The field names are keys in `graph --format json`.
    """

    kind: Literal["entry", "outside", "operation", "effect"]
    name: str
    resource: str = ""

    def __str__(self) -> str:
        return f"{self.resource}.{self.name}" if self.resource else self.name

    def matches_pattern(self, pattern: str) -> bool:
        names = (str(self), self.resource) if self.resource else (self.name,)
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)


SHARED_CALLS_NODE: Final = GraphNode("outside", "(housekeeping)")
NO_RUN_NODE: Final = GraphNode("outside", "(outside runs)")


class CallGraph:
    """A directed graph. `nodes` maps each node to its run or call count: 0 if it is only declared."""

    def __init__(self) -> None:
        self.nodes: Counter[GraphNode] = Counter()
        self.edges: dict[GraphNode, Counter[GraphNode]] = defaultdict(Counter)
        self.opaque_nodes: set[GraphNode] = set()  # nodes with an argument or result that was not captured
        self.example_run_names: dict[GraphNode, str] = {}  # one run name per entry point
        self.problems: list[str] = []  # data missing from the journals

    def add_edge(self, caller: GraphNode, callee: GraphNode, call_count: int) -> None:
        self.edges[caller][callee] += call_count
        self.nodes[caller] += 0
        self.nodes[callee] += 0 if callee.kind == "entry" else call_count  # runs are counted separately

    def get_callers(self, node: GraphNode) -> list[GraphNode]:
        return [caller for caller, callees in self.edges.items() if node in callees]

    def extract_subgraph(self, nodes: set[GraphNode]) -> "CallGraph":
        subgraph = CallGraph()
        subgraph.nodes.update({node: self.nodes[node] for node in nodes})
        subgraph.opaque_nodes = self.opaque_nodes & nodes
        for caller in nodes & self.edges.keys():
            subgraph.edges[caller].update(
                {callee: call_count for callee, call_count in self.edges[caller].items() if callee in nodes}
            )
        return subgraph


_DOT_SHAPES = {"entry": "box", "outside": "plaintext", "operation": "ellipse", "effect": "octagon"}


def format_text(graph: CallGraph, blind_spots: Sequence[str]) -> Iterator[str]:
    for node in sorted(graph.nodes, key=lambda node: (node.kind == "operation", node)):
        callees = graph.edges.get(node, Counter[GraphNode]())
        if node.kind == "entry":
            yield f"{node}  ({graph.nodes[node]:,} run{'s' * (graph.nodes[node] != 1)})"
        elif callees:
            yield str(node)
        for label, nodes in _group_by_label(callees):
            yield f"  {label}: " + ", ".join(f"{member.name} ({callees[member]:,})" for member in nodes)
    if uncalled := [node for node, count in graph.nodes.items() if node.kind == "operation" and not count]:
        yield "(declared, and never called)"
        yield from (
            f"  {label}: {', '.join(member.name for member in nodes)}"
            for label, nodes in _group_by_label(uncalled)
        )
    if blind_spots:
        yield from ("", "Not captured or not replayable:", *(f"  {blind_spot}" for blind_spot in blind_spots))


def format_json(graph: CallGraph, blind_spots: Sequence[str]) -> Iterator[str]:
    ids = _assign_ids(graph)
    nodes = [{"id": ids[node], **node._asdict(), "count": graph.nodes[node]} for node in ids]
    edges = [
        {"from": ids[caller], "to": ids[callee], "count": call_count}
        for caller, callee, call_count in _list_edges(graph)
    ]
    yield from json.dumps({"nodes": nodes, "edges": edges, "blind_spots": blind_spots}, indent=2).split("\n")


def format_dot(graph: CallGraph, blind_spots: Sequence[str]) -> Iterator[str]:
    ids = _assign_ids(graph)
    yield from ("digraph shadowcap {", "  rankdir=LR;")
    for node, number in ids.items():
        style = "solid" if graph.nodes[node] or node.kind == "outside" else "dashed"
        label = _quote_dot_string(str(node))
        yield f"  n{number} [label={label}, shape={_DOT_SHAPES[node.kind]}, style={style}];"
    yield from (
        f"  n{ids[caller]} -> n{ids[callee]} [label={call_count}];"
        for caller, callee, call_count in _list_edges(graph)
    )
    yield from (f"  // {blind_spot}" for blind_spot in blind_spots)
    yield "}"


def _group_by_label(nodes: Iterable[GraphNode]) -> Iterator[tuple[str, Iterator[GraphNode]]]:
    def get_label(node: GraphNode) -> str:
        return node.resource or ("starts" if node.kind == "entry" else "outside any port")

    return groupby(sorted(nodes, key=lambda node: (get_label(node), node)), get_label)


def _assign_ids(graph: CallGraph) -> dict[GraphNode, int]:
    return {node: number for number, node in enumerate(sorted(graph.nodes))}


def _list_edges(graph: CallGraph) -> list[tuple[GraphNode, GraphNode, int]]:
    return sorted((caller, *edge) for caller, callees in graph.edges.items() for edge in callees.items())


def _quote_dot_string(text: str) -> str:
    escaped = escape_unprintable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'


_OPAQUE_FLAG_BY_FIELD: Final = {ARGUMENTS: events.ARGUMENTS_OPAQUE, RESULT: events.RESULT_OPAQUE}


def build_graph(sources: Sequence[str], app: str | None, app_dir: str) -> CallGraph:
    """Build the graph from the journals in `sources`, and from the declarations of `app` if it is given."""
    graph, first_run = CallGraph(), None
    for source in sources:
        journal = open_journal(source)
        graph.problems += journal.problems
        for part in journal.parts():
            _GraphBuilder(graph, part).add_events()
        first_run = first_run or next(((source, run.id) for run in journal.runs() if run.complete), None)
    if app:
        from shadowcap._tools.application.worker_process import Build, load_declarations

        with _provide_startup_journal(first_run) as (source, run):
            entries, ports = load_declarations(Build(app, app_dir), source, run)
        declared = [GraphNode("operation", name, resource) for resource in ports for name in ports[resource]]
        graph.nodes.update(dict.fromkeys([*declared, *(GraphNode("entry", name) for name in entries)], 0))
    return graph


@contextmanager
def _provide_startup_journal(first_run: tuple[str, str] | None) -> Iterator[tuple[str, str | None]]:
    """Yield the (journal path, run id) to replay start-up from. An empty journal still blocks live I/O."""
    if first_run is not None:
        yield first_run
        return
    from tempfile import TemporaryDirectory

    from shadowcap._session.record import record

    with TemporaryDirectory() as directory:
        recording = record(empty_path := os.path.join(directory, "empty.scap"))
        recording.is_independent = True
        recording.start().stop()
        yield empty_path, None


def _has_unknown_type(event: Event) -> bool:
    return any(
        event[FLAGS] & flag and event[field] != OMITTED_PAYLOAD
        for field, flag in _OPAQUE_FLAG_BY_FIELD.items()
    )


class _GraphBuilder:
    """Adds the runs and calls of one session to a graph."""

    def __init__(self, graph: CallGraph, journal: Journal) -> None:
        self._graph = graph
        self._journal = journal
        self._entry_nodes = {0: NO_RUN_NODE}
        # Nested calls end before their enclosing call, so they are buffered by (run, enclosing resource).
        self._nested_calls: dict[tuple[int, str], Counter[GraphNode]] = {}

    def add_events(self) -> None:
        graph, interned_nodes = self._graph, dict[GraphNode, GraphNode]()
        for run in self._journal.runs():
            node = GraphNode("entry", get_entry_name(run))
            self._entry_nodes[self._journal.get_run_number(run.id)] = interned_nodes.setdefault(node, node)
            graph.nodes[node] += 1
            graph.example_run_names.setdefault(node, run.name)
        for _, event in self._journal.reader.enumerate_events(None):
            if event[RUN] in self._entry_nodes and (callee := self._get_callee(event)) is not None:
                self._add_call(event, callee)

    def _get_callee(self, event: Event) -> GraphNode | None:
        kind = event[KIND]
        if kind == events.RUN_START and _has_unknown_type(event):
            self._graph.opaque_nodes.add(self._entry_nodes[event[RUN]])
        if kind == events.ENTRY and event[RUN]:
            return self._entry_nodes.get(decode(self._journal.read_payload(event[RESULT])))
        # With the SHARED flag, an UNRECORDED_IO event reports lost data instead.
        is_unrecorded = kind == events.UNRECORDED_IO and not event[FLAGS] & events.SHARED
        if kind != events.CALL and not is_unrecorded:
            return None
        operation_info = self._journal.reader.decode_event_header(event)[1]
        if is_unrecorded:
            return GraphNode("effect", f"{operation_info.resource} {operation_info.operation}")
        return GraphNode("operation", operation_info.operation, operation_info.resource)

    def _add_call(self, event: Event, callee: GraphNode) -> None:
        graph = self._graph
        if _has_unknown_type(event):
            graph.opaque_nodes.add(callee)
        if event[FLAGS] & events.HAS_NESTED_CALLS:
            nested_calls = self._nested_calls.pop((event[RUN], callee.resource), Counter())
            for nested_callee, call_count in nested_calls.items():
                graph.add_edge(callee, nested_callee, call_count)
        scopes = self._journal.reader.decode_event_header(event)[0].scope.split("/")
        if enclosing := next(filter(None, map(events.parse_nested_scope, reversed(scopes))), None):
            self._nested_calls.setdefault((event[RUN], enclosing), Counter())[callee] += 1
        else:
            caller = SHARED_CALLS_NODE if event[FLAGS] & events.SHARED else self._entry_nodes[event[RUN]]
            graph.add_edge(caller, callee, 1)


# Matches "{id}", "<int:id>", and the groups and optional slash in Django's regular expressions.
_ROUTE_PARAMETER: Final = re.compile(r"\((?:[^()]|\([^()]*\))*\)[?*+]?|/\?|\{[^{}]*\}|<[^<>]*>")
_REGEX_SYNTAX: Final = re.compile(r"[\\^$]")


class Subgraph:
    """The nodes within `depth` edges of those that match `start`, avoiding those that match `exclude`."""

    def __init__(
        self,
        graph: CallGraph,
        start: Sequence[str] = (),
        depth: int | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        for pattern in (*start, *exclude):
            if not any(node.matches_pattern(pattern) for node in graph.nodes):
                raise ShadowcapError(f"no entry point, resource or operation matches {pattern!r}")
        self._graph = graph
        self._exclude = exclude
        start_nodes = [node for node in graph.nodes if self._is_start(node, start)]
        self.nodes = self._find_reachable(start_nodes, depth)
        self._add_callers([node for node in start_nodes if node.kind != "entry"])
        if not self.nodes:
            raise ShadowcapError("the region is empty")

    def build_policy(self) -> "shadowcap.Policy":
        """Return a policy that captures this subgraph, and the shared calls that its runs need to replay."""
        graph = self._graph
        shared_calls = filter(self._is_allowed, graph.edges.get(SHARED_CALLS_NODE, ()))
        operations = {node for node in (*self.nodes, *shared_calls) if node.kind == "operation"}
        outer_resources = {
            node.resource for node in operations if self.nodes & graph.edges.get(node, {}).keys()
        }
        return shadowcap.Policy(
            outside_runs=NO_RUN_NODE in self.nodes
            or bool(operations - self.nodes)
            or SHARED_CALLS_NODE in self.nodes,
            inner_calls=sorted(map(glob.escape, outer_resources)),
            rules=[*self._build_call_rules(operations), *self._build_run_rules()],
        )

    def find_blind_spots(self) -> Iterator[str]:
        """Yield a warning for each part of this subgraph that cannot be captured or replayed."""
        graph = self._graph
        for node in sorted(self.nodes):
            callees = sorted(graph.edges.get(node, ()))
            for effect in (callee for callee in callees if callee.kind == "effect"):
                yield f"{node} reaches {effect}, which goes round every port and adapter"
            omitted = [
                str(callee) for callee in callees if callee.kind != "effect" and callee not in self.nodes
            ]
            if omitted and node.kind == "entry":
                yield f"{node} will not replay without what the region leaves out: {', '.join(omitted)}"
            if node in graph.opaque_nodes:
                yield f"{node} passes values that cannot be captured; register_codec teaches their types"
            if node.kind == "entry" and not graph.nodes[node]:
                yield f"{node} has no recorded run, so what it reaches is not known"
            if node.kind == "entry" and self._get_route_pattern(node) is None:
                yield f"{node} has no route that a policy can select, so it will not be captured"
        yield from (f"the evidence is incomplete: {problem}" for problem in graph.problems)

    def _is_start(self, node: GraphNode, start: Sequence[str]) -> bool:
        is_selected = any(map(node.matches_pattern, start)) if start else node.kind in ("entry", "outside")
        return is_selected and self._is_allowed(node)

    def _is_allowed(self, node: GraphNode) -> bool:
        return not any(map(node.matches_pattern, self._exclude))

    def _find_reachable(self, start_nodes: list[GraphNode], depth: int | None) -> set[GraphNode]:
        distances = dict.fromkeys(start_nodes, 0)
        queue = deque(start_nodes)
        while queue and distances[node := queue.popleft()] != depth:
            for callee in filter(self._is_allowed, self._graph.edges.get(node, ())):
                if callee not in distances:
                    distances[callee] = distances[node] + 1
                    queue.append(callee)
        return set(distances)

    def _add_callers(self, nodes: list[GraphNode]) -> None:
        """Add the transitive callers of `nodes`, since a call is captured only as part of a run."""
        for node in nodes:
            callers = set(filter(self._is_allowed, self._graph.get_callers(node))) - self.nodes
            self.nodes |= callers
            nodes += (caller for caller in callers if caller.kind == "operation")

    def _build_call_rules(self, operations: set[GraphNode]) -> Iterator["shadowcap.Rule"]:
        """Yield rules that select `operations`. An unseen operation is recorded if its resource is."""
        resources = {node.resource for node in operations}
        for node in sorted(self._graph.nodes):
            if node.resource in resources and node not in operations and self._is_pruned(node):
                yield shadowcap.Rule(
                    resource=glob.escape(node.resource), operation=glob.escape(node.name), record=False
                )
        yield from (
            shadowcap.Rule(resource=glob.escape(resource), record=True) for resource in sorted(resources)
        )
        yield shadowcap.Rule(resource="*", record=False)

    def _is_pruned(self, node: GraphNode) -> bool:
        return not self._is_allowed(node) or not self.nodes.isdisjoint(self._graph.get_callers(node))

    def _build_run_rules(self) -> Iterator["shadowcap.Rule"]:
        """Yield route rules, longest first: the pattern for "/orders/{id}" matches "/orders/7/items"."""
        entries = (node for node in self._graph.nodes if node.kind == "entry")
        patterns = {node: pattern for node in entries if (pattern := self._get_route_pattern(node))}
        selected_patterns = [pattern for node, pattern in patterns.items() if node in self.nodes]
        for node, pattern in sorted(patterns.items(), key=lambda item: _get_specificity(item[1])):
            if node in self.nodes or any(
                fnmatchcase(self._get_example_name(node), item) for item in selected_patterns
            ):
                yield shadowcap.Rule(route=pattern, record=node in self.nodes)
        yield shadowcap.Rule(route="*", record=False)

    def _get_route_pattern(self, entry: GraphNode) -> str | None:
        """Return a glob for the run names of `entry`, or None if there is none.

        A request is sampled before routing, by a path that may have a prefix before the route.
        """
        parts = (_REGEX_SYNTAX.sub("", part) for part in _ROUTE_PARAMETER.split(entry.name))
        route = "*".join(map(glob.escape, parts))
        patterns = (
            (route, route.replace(" /", " /*/", 1)) if " /" in entry.name else [glob.escape(entry.name)]
        )
        return next(
            (pattern for pattern in patterns if fnmatchcase(self._get_example_name(entry), pattern)), None
        )

    def _get_example_name(self, entry: GraphNode) -> str:
        return self._graph.example_run_names.get(entry, entry.name)


def _get_specificity(pattern: str) -> tuple[int, int, str]:
    return -pattern.count("/"), pattern.count("*"), pattern
