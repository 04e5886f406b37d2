"""Pooling, padding and resizing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Kind, Rule


def _cubic_taps(t: Tensor) -> dict[int, Tensor]:
    """Keys' cubic convolution kernel with a = -0.75, at the four pixels around a place `t` past pixel 0."""
    near = {offset: (1.25 * d - 2.25) * d * d + 1 for offset, d in ((0, t), (1, 1 - t))}
    return near | {offset: ((3.75 - 0.75 * d) * d - 6) * d + 3 for offset, d in ((-1, 1 + t), (2, 2 - t))}


def _resize_backward(cubic: bool, a: Arguments) -> Tensor:
    """Axis by axis. The float32 coordinates make most of the error."""
    grad: Tensor = a["grad_output"]
    scales = [value for key, value in a.items() if key.startswith("scales")]
    sizes = zip(a["input_size"][2:], a["output_size"], scales, strict=True)
    for axis, (before, after, scale) in enumerate(sizes, 2):
        if before == after and scale not in (None, 1):
            # Some of PyTorch's kernels ignore such a scale, and some do not.
            raise NotImplementedError
        places = torch.arange(after, dtype=grad.dtype, device=grad.device)
        if a["align_corners"]:
            places = places * ((before - 1) / max(after - 1, 1))
        else:
            places = (places + 0.5) * (1 / scale if scale else before / after) - 0.5
        pixels = places.floor()
        past, rows = places - pixels, grad.movedim(axis, -1)
        taps = _cubic_taps(past) if cubic else {0: 1 - past, 1: past}
        targets = torch.cat([(pixels.long() + offset).clamp(0, before - 1) for offset in taps])
        terms = torch.cat([rows * weights for weights in taps.values()], -1)
        grad = rows.new_zeros(*rows.shape[:-1], before).index_add(-1, targets, terms).movedim(-1, axis)
    return grad


def _spatial(names: str, kind: Kind, ranks: tuple[int, ...], **facts: Any) -> list[Rule]:
    """The ops of each rank, which stands for `{}` in their names."""
    return [
        Rule(names.replace("{}", str(rank)), kind, trailing=partial(_always, rank), **facts) for rank in ranks
    ]


def _always(rank: int, _: Arguments) -> int:
    return rank


RULES = [
    Rule("constant_pad_nd", Kind.MOVE, trailing=lambda a: len(a["pad"]) // 2),
    *_spatial(
        "reflection_pad{}d replication_pad{}d upsample_nearest{}d _upsample_nearest_exact{}d",
        Kind.MOVE,
        (1, 2, 3),
    ),
    Rule("im2col pixel_shuffle pixel_unshuffle channel_shuffle max_unpool2d max_unpool3d", Kind.MOVE),
    *_spatial("max_pool{}d_with_indices adaptive_max_pool{}d", Kind.SELECT, (2, 3)),
    *_spatial("avg_pool{}d _adaptive_avg_pool{}d", Kind.LINEAR, (2, 3), window_mean=True),
    Rule(
        """avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
        _adaptive_avg_pool3d_backward""",
        Kind.LINEAR,
        window_mean=True,
    ),
    Rule(
        """col2im unfold_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward
        upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
        reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward
        replication_pad2d_backward""",
        Kind.LINEAR,
    ),
    Rule(
        "upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward",
        formula=partial(_resize_backward, False),
    ),
    Rule("upsample_bicubic2d_backward", formula=partial(_resize_backward, True)),
]
