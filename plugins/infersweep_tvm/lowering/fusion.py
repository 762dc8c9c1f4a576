"""Decides which nodes share a kernel."""

from dataclasses import dataclass, field

from infersweep_tvm.frontend.graph import Graph
from infersweep_tvm.frontend.nodes import Node
from infersweep_tvm.kernels.activations import OPERATORS


@dataclass(eq=False)
class Group:
    """At most one heavy operator, and the element-wise ones between it and the root."""

    root: Node
    anchor: Node | None = None
    terms: list[Node] = field(default_factory=list)
    """The element-wise nodes, in topological order."""
    scores: "Group | None" = None
    """For attention, whose anchor is the second matmul: the group that feeds the softmax."""
    gate: tuple[Node, Node] | None = None
    """For squeeze-and-excite, whose anchor is the next convolution: its input and the factors."""

    @property
    def computes(self) -> bool:
        return any(term.op != "identity" for term in self.terms)


def fuse(graph: Graph, anchors: set[Node]) -> dict[Node, Group]:
    """Maps each fused node to its group. `anchors` are the nodes that have a dedicated kernel."""
    groups: dict[Node, Group] = {}
    outputs = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        is_term = node.op in OPERATORS and node.is_float
        if not is_term and node not in anchors:
            continue
        group = groups.get(node.users[0]) if node.users and node not in outputs else None
        joins = (
            group is not None
            and all(groups.get(user) is group and user is not group.anchor for user in node.users)
            and node.shape == group.root.shape
            # LLVM would fuse the multiply and an add into an FMA, which rounds only once.
            and not (node.exact and node.op in ("multiply", "square"))
            and not node.affine  # it is rounded by being stored
            and (is_term or not (group.anchor or (node.op == "concat" and group.computes)))
        )
        groups[node] = group = group if group and joins else Group(node)
        if is_term:
            group.terms.insert(0, node)
        else:
            group.anchor = node

    def single_use_group(node: Node) -> Group | None:
        is_inner = len(node.users) == 1 and node not in outputs and not node.affine
        return groups.get(node) if is_inner else None

    for group in dict.fromkeys(groups.values()):
        if group.anchor and (before := single_use_group(group.anchor.args[0])):
            if scores := _attention(group.anchor, before, single_use_group(before.root.args[0])):
                group.scores = scores
                groups |= dict.fromkeys([before.root, scores.root], group)
            elif gate := _gate(group.anchor, before):
                group.gate = gate
                groups[before.root] = group
    return groups


def _attention(product: Node, softmax: Group, scores: Group | None) -> Group | None:
    if not (scores and scores.anchor and product.op == scores.anchor.op == "matmul"):
        return None
    rank, factors = len(product.shape), (*scores.anchor.args, product.args[1])
    matches = (
        softmax.root.op == "nn.softmax"
        and softmax.root.attrs.axis % rank == rank - 1
        and rank in (3, 4)
        and all(node.shape[:-2] == product.shape[:-2] for node in factors)
        and not scores.scores
    )
    return scores if matches else None


def _gate(convolution: Node, scaling: Group) -> tuple[Node, Node] | None:
    if convolution.op != "nn.conv2d" or [term.op for term in scaling.terms] != ["multiply"]:
        return None
    shape = scaling.root.shape
    pointwise = convolution.args[1].shape[1:] == (shape[1], 1, 1)
    if pointwise and not any(convolution.attrs.padding) and not scaling.anchor:
        for image, factors in (scaling.root.args, scaling.root.args[::-1]):
            if image.shape == shape and factors.shape == (*shape[:2], 1, 1):
                return image, factors
    return None
