"""Ops that make tensors, or move values without changing them."""

import torch

from ulprit._aten.rules import Arguments, Kind, Rule


def _accumulating(a: Arguments) -> Kind | None:
    return Kind.LINEAR if a.get("accumulate") else None


def _largest_values(a: Arguments) -> Arguments:
    top = torch.finfo(a["self"].dtype).max
    return {"posinf": top, "neginf": -top}


RULES = [
    Rule("_to_copy", Kind.CAST, cast=True),
    Rule("copy", Kind.CAST, cast=True, overwrites=True),
    Rule("empty empty_like empty_strided empty_permuted new_empty new_empty_strided", Kind.EMPTY),
    Rule("lift_fresh", lifts=True),
    # It has no memory.
    Rule("_efficientzerotensor", stand_in=torch.ops.aten.zeros, idle=True),
    Rule("_unsafe_view resize resize_as _pin_memory", idle=True),
    Rule("record_stream", idle=True, changes=lambda _: {"self": False}, device_only="it computes nothing"),
    Rule("set", idle=True, reaches_out=True),
    Rule("from_file save _print warn", reaches_out=True),
    Rule("detach", detaches=True),
    Rule("zeros ones", Kind.MOVE, constant=True),
    Rule("zeros_like ones_like new_zeros new_ones new_full", Kind.MOVE, constant=True, shape_only=True),
    Rule("full", Kind.MOVE, constant=True, fills=True),
    Rule("full_like", Kind.MOVE, constant=True, shape_only=True, fills=True),
    Rule("scalar_tensor", Kind.MOVE, fills=True),
    Rule("zero", Kind.MOVE, constant=True, overwrites=True),
    Rule("fill", Kind.MOVE, constant=True, overwrites=True, replaces=True),
    Rule("eye", Kind.MOVE),
    Rule("clone", Kind.MOVE, loop=lambda a: a["self"], duplicates=True, elementwise=True, keeps_tails=True),
    Rule("cat stack", Kind.MOVE, along_dim=True, keeps_tails=True),
    Rule("index_select", Kind.MOVE, along_dim=True, gathers="self", vector_index=True, keeps_tails=True),
    Rule("gather", Kind.MOVE, along_dim=True, gathers="self", keeps_tails=True),
    Rule("index", Kind.MOVE, gathers="self", takes_masks=True, replaces=True, keeps_tails=True),
    Rule("_unsafe_index take", Kind.MOVE, gathers="self"),
    Rule("flip roll slice_scatter select_scatter", Kind.MOVE, along_dim=True),
    Rule("masked_select", Kind.MOVE, shaped_by_data=True, replaces=True),
    Rule(
        "where",
        Kind.MOVE,
        loop=lambda a: a["self"].where(a["condition"], a["other"]),
        fills=True,
        elementwise=True,
        replaces=True,
    ),
    Rule(
        "masked_fill",
        Kind.MOVE,
        loop=lambda a: a["self"].masked_fill(a["mask"], a["value"]),
        shy_argument=2,
        masks_region=True,
        fills=True,
        elementwise=True,
        replaces=True,
    ),
    Rule("tril triu", Kind.MOVE, masks_region=True, replaces=True),
    Rule("index_put _index_put_impl", Kind.MOVE, refine=_accumulating, across_batch=True, replaces=True),
    Rule("_unsafe_index_put put", Kind.MOVE, refine=_accumulating),
    Rule("abs", Kind.MOVE, complex_kind=Kind.LIBRARY, loop=lambda a: a["self"].abs()),
    Rule("neg", Kind.MOVE, loop=lambda a: -a["self"]),
    Rule("nan_to_num", Kind.MOVE, defaults=_largest_values, absorbs=True),
    Rule(
        """masked_scatter rot90 repeat diag_embed block_diag copysign index_copy index_fill
        diagonal_scatter as_strided_scatter slice_backward select_backward diagonal_backward complex
        conj_physical _conj_physical""",
        Kind.MOVE,
    ),
]
