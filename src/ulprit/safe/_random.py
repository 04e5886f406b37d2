"""PyTorch's exponential and multinomial samplers, without the draws that cannot happen."""

import math
import numbers
from typing import TYPE_CHECKING, Any

from ulprit import _native
from ulprit._errors import UnsupportedTypeError, UsageError
from ulprit._values import arrays
from ulprit.formats import Format
from ulprit.safe import _reduce, _storage
from ulprit.safe._cast import cast_no_underflow

if TYPE_CHECKING:
    from torch import Generator, Tensor

# Below this, copying the generator's state out and back takes longer than PyTorch takes to draw.
_NATIVE_FROM = 1024
# PyTorch's limit, which keeps an index exact in float32.
_MAX_CATEGORIES = 2**24


def exponential_(x: "Tensor", lambd: float = 1, *, generator: "Generator | None" = None) -> "Tensor":
    """`x.exponential_(lambd)`, with the smallest subnormal wherever that gives zero at a finite rate.

    On the CPU every other value, and the generator's end state, are PyTorch's own.
    """
    format = _check_tensor(x, "exponential_", generator)
    if arrays.is_torch(lambd) and lambd.numel() == 1:
        lambd = lambd.item()
    if not isinstance(lambd, numbers.Real) or not lambd > 0:
        raise UsageError(f"lambd must be a positive number, not {lambd!r}.")
    if x.numel() and any(n > 1 and step == 0 for n, step in zip(x.shape, x.stride(), strict=True)):
        raise UsageError("Several elements of this tensor share one place in memory. Fill a clone of it.")

    import torch

    rate = float(lambd)
    if format.itemsize == 1:
        wide = exponential_(torch.empty_like(x, dtype=torch.float32), rate, generator=generator)
        return x.copy_(cast_no_underflow(wide.clamp_max_(format.max), format))
    if math.isinf(rate):
        return x.exponential_(rate, generator=generator)
    if not _fill_natively(x, rate, generator):
        x.exponential_(rate, generator=generator)
        # As integers, 1 is the smallest subnormal and both zeros are below it.
        x.detach().view(getattr(torch, f"int{format.bits}")).clamp_min_(1)
    return x


def _check_tensor(x: Any, function: str, generator: object) -> Format:
    if not arrays.is_torch(x):
        raise UnsupportedTypeError(f"safe.{function} takes a PyTorch tensor, not {type(x).__name__}.")

    import torch

    if generator is not None and not isinstance(generator, torch.Generator):
        raise UnsupportedTypeError(f"generator must be a torch.Generator, not {type(generator).__name__}.")
    return _storage.float_format(_storage.format_of(x, function), f"The input of safe.{function}")


def _fill_natively(x: "Tensor", rate: float, generator: "Generator | None") -> bool:
    import torch

    if not _storage.in_host_memory(x) or x.numel() < _NATIVE_FROM or _storage.needs_gradient(x):
        return False
    generator = torch.default_generator if generator is None else generator
    if generator.device.type != "cpu" or (x.is_inference() and not torch.is_inference_mode_enabled()):
        return False

    from ulprit.safe import _stream

    # PyTorch fills in the order of memory.
    ordered = x.detach().permute(sorted(range(x.ndim), key=x.stride, reverse=True)).squeeze()
    steps = ordered.stride()
    if any(outer <= inner for outer, inner in zip(steps, steps[1:], strict=False)):  # noqa: RUF007
        return False
    dense = ordered if ordered.is_contiguous() else ordered.new_empty(ordered.shape)
    if not _stream.fill(dense, rate, generator):
        return False
    if dense is not ordered:
        ordered.copy_(dense)
    torch.autograd.graph.increment_version(x)
    return True


def multinomial(
    input: "Tensor",
    num_samples: int,
    replacement: bool = False,
    *,
    generator: "Generator | None" = None,
    out: "Tensor | None" = None,
) -> "Tensor":
    """`torch.multinomial`, except that a category of probability zero is never drawn.

    On the CPU the generator's end state is PyTorch's own, and so is the result of every row whose noise
    holds no zero and for which PyTorch draws possible categories.
    """
    format = _check_tensor(input, "multinomial", generator)
    _check_shapes(input, num_samples, replacement, out)

    import torch

    weights = input.detach().float() if format.itemsize == 1 else input.detach()
    if weights.numel() == 0 or weights.is_meta:
        drawn = weights.new_empty((*weights.shape[:-1], num_samples), dtype=torch.int64)
    else:
        largest = _check_weights(weights, 1 if replacement else num_samples)
        if replacement and num_samples > 1:
            drawn = _search(weights, largest, num_samples, generator)
        else:
            drawn = _race(weights, num_samples, generator)
    return drawn if out is None else out.resize_(drawn.shape).copy_(drawn)


def _check_shapes(weights: "Tensor", count: Any, replacement: bool, out: Any) -> None:
    import torch

    if weights.ndim not in (1, 2):
        raise UsageError(f"The probabilities must have 1 or 2 dimensions, not {weights.ndim}.")
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
        raise UsageError(f"num_samples must be a positive integer, not {count!r}.")
    categories = weights.shape[-1]
    if not 1 <= categories <= _MAX_CATEGORIES:
        raise UsageError(f"There must be from 1 to 2^24 categories, not {categories:,}.")
    if not replacement and int(count) > categories:
        raise UsageError(f"Cannot draw {count} of {categories} categories without replacement.")
    if out is not None and not (
        arrays.is_torch(out) and (out.dtype, out.device) == (torch.int64, weights.device)
    ):
        raise UsageError("out must be an int64 tensor on the device of the probabilities.")


def _check_weights(weights: "Tensor", needed: int) -> "Tensor":
    """Refuses bad weights before anything is drawn. Returns the largest of each row."""
    largest = _reduce.max(weights, -1, keepdim=True)
    if not (_reduce.min(weights) >= 0) & largest.isfinite().all():
        raise UsageError("The probabilities hold a negative number, an infinity or NaN.")
    if not largest.all():
        raise UsageError("The probabilities of a row are all zero.")
    if needed > 1 and (fewest := int(weights.count_nonzero(-1).min())) < needed:
        raise UsageError(
            f"Cannot draw {needed} categories without replacement: in one row only {fewest} are possible."
        )
    return largest  # type: ignore[no-any-return]


def _race(weights: "Tensor", count: int, generator: "Generator | None") -> "Tensor":
    """PyTorch's method: the winners are the largest of weight / noise, with exponential noise."""
    import torch

    noise = exponential_(torch.empty_like(weights), generator=generator)
    if count == 1 and _storage.in_host_memory(weights) and weights.element_size() <= 4:
        drawn = _native_winner(weights, noise)
    else:
        drawn = _winners(weights / noise, count)
    # A quotient that underflows ties with the impossible categories. Logarithms cannot underflow.
    wrong = (weights.gather(-1, drawn) == 0).any(-1)
    if wrong.any():
        wide = torch.promote_types(weights.dtype, torch.float32)
        drawn[wrong] = _winners(weights[wrong].to(wide).log() - noise[wrong].to(wide).log(), count)
    return drawn


def _winners(scores: "Tensor", count: int) -> "Tensor":
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices


def _native_winner(weights: "Tensor", noise: "Tensor") -> "Tensor":
    import torch

    drawn = weights.new_empty((*weights.shape[:-1], 1), dtype=torch.int64)
    top, bottom = (arrays.as_array(torch.atleast_2d(x)) for x in (weights, noise))
    codec, encoding = _native.codec(top.format), _storage.encoding(top.format)
    _native.core.safe_race(top.bits, bottom.bits, codec, encoding, arrays.as_array(drawn).bits)
    return drawn


def _search(weights: "Tensor", largest: "Tensor", count: int, generator: "Generator | None") -> "Tensor":
    """PyTorch's search of the running sum, which is sound while that sum is wide and finite."""
    import torch

    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    # Scaling by a power of two changes no draw.
    huge = largest.to(weights.dtype) > torch.finfo(weights.dtype).max / (2 * _MAX_CATEGORIES)
    if huge.any():
        weights = torch.where(huge, weights / (2 * _MAX_CATEGORIES), weights)
    return torch.multinomial(weights, count, replacement=True, generator=generator)
