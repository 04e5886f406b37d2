"""Which axis of each of an op's tensors runs along an axis of its result, so that both can be cut alike."""

from ulprit._aten.ops import Kind
from ulprit._aten.schemas import describe, each
from ulprit._tape.nodes import Node, Ref

Followers = list[int | None]
"""For each of a node's inputs: its axis that is cut, or None if all of it is needed."""
_ALONG_DIM = (Kind.SUM, Kind.SCAN, Kind.SELECT, Kind.KINK, Kind.FFT)


def _broadcast(ref: Ref, axis: int, rank: int) -> int | None:
    own = axis - rank + len(ref.shape)
    return own if own >= 0 and ref.shape[own] > 1 else None


def _named_inputs(node: Node) -> list[tuple[str, Ref]]:
    return [(name, ref) for name, value in node.arguments.items() for ref in each(Ref, value)]


def _along_dim(node: Node, axis: int) -> Followers | None:
    out, inputs = node.outputs[0], _named_inputs(node)
    rank = max(len(ref.shape) for ref in (out, inputs[0][1]))
    given = node.arguments.get("dim", node.arguments.get("dims"))
    dims = {dim % rank for dim in each(int, given)}
    others = [place for place in range(rank) if place not in dims]
    if not dims or len(out.shape) not in (rank, len(others)):
        return None
    place = axis if len(out.shape) == rank else others[axis]
    if place in dims:
        if node.rule.gathers is None or node.written:
            return None
        return [
            None if name == node.rule.gathers else 0 if node.rule.vector_index else place
            for name, _ in inputs
        ]
    return [
        None
        if not ref.shape or (name == "index" and node.rule.vector_index)
        else place
        if len(ref.shape) == rank
        else others.index(place)
        for name, ref in inputs
    ]


def _indexed(node: Node, axis: int) -> Followers | None:
    """For `source[:, :, i, j]`."""
    given = node.arguments["indices"]
    indices = given if isinstance(given, list) else [given]
    places = [place for place, index in enumerate(indices) if index is not None]
    source, *tensors = node.inputs
    masked = any(ref.dtype.itemsize == 1 for ref in tensors)
    if node.written or masked or not places or places[-1] - places[0] >= len(places):
        return None
    rank = max(len(ref.shape) for ref in tensors)
    if places[0] <= axis < places[0] + rank:
        return [None, *(_broadcast(ref, axis - places[0], rank) for ref in tensors)]
    from_the_end = axis - len(node.outputs[0].shape) + len(source.shape)
    return [axis if axis < places[0] else from_the_end, *[None] * len(tensors)]


def _by_rule(node: Node, axis: int) -> Followers | None:
    rule, rank = node.rule, len(node.outputs[0].shape)
    if node.kind is Kind.BITS:
        source, target = (ref.shape[0] * ref.dtype.itemsize for ref in (*node.inputs, *node.outputs))
        return [0] if source == target else None
    if node.op is None or rule.constant or rule.elementwise or node.kind is Kind.EMPTY:
        return [_broadcast(ref, axis, rank) for ref in node.inputs]
    if rule.shaped_by_data:
        return None
    if rule.trailing is not None:
        return [axis] * len(node.inputs) if axis < rank - rule.trailing(node.arguments) else None
    if describe(node.op).pointwise or (rule.masks_region and axis < rank - 2):
        return [_broadcast(ref, axis, rank) for ref in node.inputs]
    # `all` and `any` are decisions that take a `dim`.
    if rule.along_dim or node.kind in _ALONG_DIM or (node.kind is Kind.JUMP and "keepdim" in node.arguments):
        return _along_dim(node, axis)
    if rule.gathers is not None and "indices" in node.arguments:
        return _indexed(node, axis)
    if rule.product and rule.axes is not None and not node.written:
        axes = rule.axes(node.arguments, rank)
        found = [
            axes[name].index(axis) if axis in axes.get(name, ()) else None for name, _ in _named_inputs(node)
        ]
        return found if any(own is not None for own in found) else None
    return None


def followers(node: Node, axis: int) -> Followers | None:
    """None if the op mixes values along this axis of its results, or is not known not to."""
    shapes = {ref.shape for ref in node.outputs}
    found = _by_rule(node, axis) if len(shapes) == 1 else None
    if found is None or node.kind is Kind.BITS:
        return found
    length = node.outputs[0].shape[axis]
    pairs = zip(node.inputs, found, strict=True)
    return found if all(own is None or ref.shape[own : own + 1] == (length,) for ref, own in pairs) else None
