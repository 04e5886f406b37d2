"""Products of fp8 or fp4 operands with scales: for a tensor, for each row, or for each block."""

import functools
from enum import IntEnum

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Rule, widened
from ulprit._aten.table.products import grouped


class Recipe(IntEnum):
    """As `torch.nn.functional.ScalingType`, which PyTorch 2.9 lacks."""

    TENSOR = 0
    ROW = 1
    BLOCK_16 = 2
    BLOCK_32 = 3
    BLOCK_128 = 4
    SQUARE_128 = 5


_WIDTHS = {Recipe.BLOCK_16: 16, Recipe.BLOCK_32: 32, Recipe.BLOCK_128: 128, Recipe.SQUARE_128: 128}
_BY_SCALE_DTYPE = {torch.float8_e4m3fn: Recipe.BLOCK_16, torch.float8_e8m0fnu: Recipe.BLOCK_32}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# cuBLAS stores block scales in tiles of 128 rows and 4 columns, with rows 32 apart next to each other.
_TILE_ROWS, _TILE_COLUMNS, _INTERLEAVED = 128, 4, 32


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


def _rows(x: Tensor) -> Tensor:
    """The values of an operand whose last axis is summed over. Packed fp4 has the earlier in the low bits."""
    if x.dtype != torch.float4_e2m1fn_x2:
        if x.itemsize not in (1, 8) or not x.is_floating_point():
            raise NotImplementedError
        wide: Tensor = widened(x)
        return wide
    packed = x.view(torch.uint8).long()
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device=x.device)
    return values[torch.stack([packed & 15, packed >> 4], -1).flatten(-2)]


class _Scales:
    """One level of an operand's scales. A grouped product takes each group's share in turn."""

    def __init__(self, scales: Tensor, recipe: int, swizzled: bool) -> None:
        self.recipe, self._swizzled = Recipe(recipe), swizzled
        self._flat: Tensor = widened(scales).reshape(-1)
        self._taken = 0

    def _take(self, count: int) -> Tensor:
        self._taken += count
        return self._flat[self._taken - count : self._taken].reshape(count)

    @property
    def used_up(self) -> bool:
        return self._taken == len(self._flat)

    def factors(self, rows: int, columns: int) -> Tensor:
        """For the next `rows` by `columns` values, in a shape that broadcasts to them."""
        if self.recipe is Recipe.TENSOR:
            return (self._take(1) if len(self._flat) > 1 or not self._taken else self._flat)[:, None]
        if self.recipe is Recipe.ROW:
            return self._take(rows)[:, None]
        blocks = _ceil(columns, _WIDTHS[self.recipe])
        if self.recipe is Recipe.SQUARE_128:
            bands = _ceil(rows, 128)
            grid = self._take(bands * blocks).reshape(bands, blocks).repeat_interleave(128, 0)
        elif self._swizzled:
            down, across = _ceil(rows, _TILE_ROWS), _ceil(blocks, _TILE_COLUMNS)
            tiles = self._take(down * across * _TILE_ROWS * _TILE_COLUMNS)
            tiles = tiles.reshape(down, across, _INTERLEAVED, _TILE_ROWS // _INTERLEAVED, _TILE_COLUMNS)
            grid = tiles.permute(0, 3, 2, 1, 4).reshape(down * _TILE_ROWS, across * _TILE_COLUMNS)
        else:
            grid = self._take(rows * blocks).reshape(rows, blocks)
        return grid[:rows, :blocks].repeat_interleave(_WIDTHS[self.recipe], 1)[:, :columns]


def _product(left: list[_Scales], right: list[_Scales], x: Tensor, y: Tensor) -> Tensor:
    """Block scales apply to the terms, and the others to the sum."""
    operands, outer = [], []
    for values, levels, first in ((x, left, True), (y.T, right, False)):
        for level in levels:
            factors = level.factors(*values.shape)
            if level.recipe in _WIDTHS:
                values = values * factors
            else:
                outer.append(factors if first else factors.T)
        operands.append(values)
    return functools.reduce(torch.mul, outer, operands[0] @ operands[1].T)


def _implied(scales: Tensor, x: Tensor, is_grouped: bool) -> _Scales:
    """The first form of these ops tells the recipe from the scales' dtype and shape."""
    if scales.dtype in _BY_SCALE_DTYPE:
        return _Scales(scales, _BY_SCALE_DTYPE[scales.dtype], not (torch.version.hip or scales.is_xpu))
    if is_grouped or scales.numel() == 1:
        return _Scales(scales, Recipe.ROW if is_grouped else Recipe.TENSOR, False)
    blocks = _ceil(x.shape[1], 128)
    recipes = {
        (_ceil(len(x), 128), blocks): Recipe.SQUARE_128,
        (len(x), blocks): Recipe.BLOCK_128,
        (len(x), 1): Recipe.ROW,
    }
    if (shape := (len(scales), scales.numel() // len(scales))) not in recipes:
        raise NotImplementedError
    return _Scales(scales, recipes[shape], False)


def _levels(a: Arguments, side: str, x: Tensor) -> list[_Scales]:
    given, is_grouped = a[f"scale_{side}"], "offs" in a
    if isinstance(given, Tensor):
        transposed = side == "b" and given.ndim == 2 and given.itemsize > 1 and not is_grouped
        return [_implied(given.T if transposed else given, x, is_grouped)]
    swizzles = [*a[f"swizzle_{side}"], *[0] * len(given)]
    levels = []
    for scales, recipe, swizzle in zip(given, a[f"recipe_{side}"], swizzles, strict=False):
        if recipe == Recipe.SQUARE_128:
            # These come with the summed axis first, and padded to a multiple of 4.
            scales = scales[: _ceil(x.shape[-1], 128)].T
        levels.append(_Scales(scales, recipe, bool(swizzle)))
    return levels


def _scaled_mm(a: Arguments) -> Tensor:
    if a.get("scale_result") is not None or list(a.get("contraction_dim") or (1, 0)) not in (
        [1, 0],
        [-1, -2],
    ):
        raise NotImplementedError
    x, y = _rows(a["self"]), _rows(a["mat2"].mT)
    left, right = _levels(a, "a", x), _levels(a, "b", y)
    multiply = functools.partial(_product, left, right)
    if "offs" in a:
        return grouped(a | {"self": x, "mat2": y.mT}, multiply)
    product = multiply(x, y.T)
    if not all(level.used_up for level in (*left, *right)):
        raise NotImplementedError
    return product if a["bias"] is None else product + widened(a["bias"])


_scaled = functools.partial(Rule, formula=_scaled_mm, stored=True)

RULES = [
    _scaled("_scaled_mm _scaled_mm_v2", result_dtype=lambda a: a["out_dtype"] or a["self"].dtype),
    _scaled(
        "_scaled_grouped_mm _scaled_grouped_mm_v2",
        result_dtype=lambda a: a["out_dtype"] or torch.bfloat16,
        device_only="its formula covers neither a bias nor a scale for the result",
    ),
]
