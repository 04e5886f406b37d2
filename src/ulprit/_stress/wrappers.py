"""Functions that stand in for a kernel. A regression test gets their source, so each must stand alone."""

from collections.abc import Callable
from typing import Any


def after_other_values(kernel: Callable[..., Any], earlier: tuple[Any, ...]) -> Callable[..., Any]:
    """Calls the kernel on `earlier` first, in the very buffers that then get the real arguments."""
    from torch import Tensor
    from torch.utils._pytree import tree_leaves

    def fill(buffers: list[Any], values: list[Any]) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            (buffer.detach() if isinstance(buffer, Tensor) else buffer)[...] = value

    def call(*args: Any) -> Any:
        buffers, others = ([a for a in tree_leaves(x) if getattr(a, "shape", ())] for x in (args, earlier))
        real = [a.detach().clone() if isinstance(a, Tensor) else a.copy() for a in buffers]
        fill(buffers, others)
        kernel(*args)
        fill(buffers, real)
        return kernel(*args)

    return call


def with_cotangent(function: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    """Changes the gradient that flows into each output."""
    import torch
    from torch.utils._pytree import tree_map_only

    def hooked(output: Any) -> Any:
        if output.requires_grad:
            output = torch.ops.aten.alias(output)
            output.register_hook(change)
        return output

    def call(*args: Any) -> Any:
        return tree_map_only(torch.Tensor, hooked, function(*args))

    # By these, a module's parameters and buffers are still found.
    vars(call).update(__self__=getattr(function, "__self__", function), __wrapped__=function)
    return call


def in_larger_tables(
    kernel: Callable[..., Any], index: int, tables: tuple[int, ...], unused: int
) -> Callable[..., Any]:
    """Puts that many unused elements before the rows of the tables, and moves the index along."""
    import mmap

    import torch

    def enlarged(table: Any, rows: int) -> Any:
        size = (rows + len(table)) * table[0].numel()
        # The first half is for a wrapped offset to land in. 0x4000 is Linux's MAP_NORESERVE.
        try:
            space = mmap.mmap(-1, 2 * size * table.itemsize, flags=mmap.MAP_PRIVATE | 0x4000)
        except (OSError, AttributeError) as error:
            raise MemoryError("no address space") from error
        large = torch.frombuffer(space, dtype=torch.uint8).view(table.dtype)[size:].view(-1, *table.shape[1:])
        large[rows:] = table
        return large

    def call(*args: Any) -> Any:
        rows, moved = -(-unused // min(args[place][0].numel() for place in tables)), list(args)
        moved[index] = torch.where(args[index] < 0, args[index], args[index] + rows)
        for place in tables:
            moved[place] = enlarged(args[place], rows)
        output = kernel(*moved)
        for place in tables:
            args[place].copy_(moved[place][rows:])
        return output

    return call
