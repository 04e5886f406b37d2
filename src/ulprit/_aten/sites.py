"""Where a running op comes from: the user's source line and the module. It installs no hooks."""

import contextlib
import functools
import itertools
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ulprit._aten import watch

_PASSING, _OURS, _TORCH, _PYTHON, _INSTALLED, _USER = range(6)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _folders(*names: str) -> tuple[str, ...]:
    return tuple(f"{_PACKAGE}{name}{os.sep}" for name in names)


_WATCHERS = _folders("_aten", "_tape")
# The parts of ulprit that compute as a user's code does: its safe kernels, and the demo's references.
_EXAMPLES = _folders("safe", "_cli")
_CALLS_MODULE = Module._call_impl.__code__
# A graph with more nodes than this loses the forward lines of its oldest ones. The ring takes 1 MB.
_REMEMBERED = 1 << 17
_base_name = functools.cache(os.path.basename)


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{_base_name(self.file)}:{self.number}"


class CallSite(NamedTuple):
    line: SourceLine | None
    """The innermost line that is not PyTorch's. For a backward op, that of its forward op."""
    caller: SourceLine | None
    """The innermost line that is in no installed package."""
    module: str | None
    """As `named_modules` of the outermost module has it; that module itself goes by its class."""
    direct: bool
    """Whether `line` calls the op itself, and not through a Python function of PyTorch's."""
    backward: bool = False
    ours: bool = False
    """Whether ulprit itself calls the op, as its safe kernels and checks do."""


@functools.cache
def _owner(file: str) -> int:
    # Operators and watchers add no arithmetic of their own.
    if file.startswith((torch._tensor.__file__, torch._ops.__file__, watch.__file__, *_folders("_audit"))):
        return _PASSING
    if file.startswith(_PACKAGE):
        return _OURS
    if file.startswith(os.path.dirname(torch.__file__) + os.sep):
        return _TORCH
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return _INSTALLED
    return _PYTHON if file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen ")) else _USER


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.cache
def _is_program(file: str) -> bool:
    """Whether the file is part of what is watched, and not of PyTorch or of the means to watch it."""
    return (_owner(file) >= _PYTHON and file != contextlib.__file__) or file.startswith(_EXAMPLES)


def program_lines() -> Iterator[SourceLine]:
    """The program's lines that led to the running op, the innermost first."""
    for frame in _frames():
        if _is_program(frame.f_code.co_filename):
            yield SourceLine(frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def _ends_the_search(file: str) -> bool:
    return _is_program(file) or (file.startswith(_PACKAGE) and not file.startswith(_WATCHERS))


def reference_line() -> SourceLine | None:
    """The innermost line of a function that ulprit has called. A bare PyTorch function has none."""
    for frame in _frames():
        if _ends_the_search(file := frame.f_code.co_filename):
            return SourceLine(file, frame.f_lineno) if _is_program(file) else None
    return None


def is_under_compile() -> bool:
    """Whether the running op is called by a function that was given to `torch.compile`."""
    return "torch._dynamo" in sys.modules and any(
        frame.f_code.co_name == "compile_wrapper" and _owner(frame.f_code.co_filename) == _TORCH
        for frame in _frames()
    )


class CallSites:
    """Call `here` from a watcher for every op, views too, so that backward ops can be traced."""

    def __init__(self) -> None:
        self._paths: dict[int, tuple[weakref.ref[Module], str]] = {}
        self._parameters: watch.ByStorage[str] = watch.ByStorage()
        self._known: dict[CallSite, CallSite] = {}
        self._ring: list[CallSite | None] = [None] * _REMEMBERED
        self._first = self._made = watch.nodes_made()
        self._last: CallSite | None = None

    def here(self, needed: bool = True) -> CallSite | None:
        """None if the site is not `needed` and no backward op will ask for it."""
        node, made = watch.running_backward(), watch.nodes_made()
        if not needed and made <= self._made:
            return None
        site = self._walk()
        if node is not None:
            site = self._in_backward(site, node)
        site = self._known.setdefault(site, site)
        if made > self._made:
            # An in-place op on a view makes further nodes after it has run.
            for number in range(max(self._made, made - _REMEMBERED), made - 1):
                self._ring[number % _REMEMBERED] = self._last
            self._ring[(made - 1) % _REMEMBERED] = self._last = site
            self._made = made
        return site

    def owner(self, tensor: Tensor) -> str | None:
        """The module that has this tensor as a parameter."""
        return self._parameters.get(tensor)

    def _in_backward(self, site: CallSite, node: watch.Backward) -> CallSite:
        if node.leaf is not None:
            plain = node.leaf.layout is torch.strided
            return site._replace(module=self.owner(node.leaf) if plain else None, backward=True)
        remembered = max(self._first, self._made - _REMEMBERED) <= node.number < self._made
        forward = self._ring[node.number % _REMEMBERED] if remembered else None
        if forward is None:
            return site._replace(backward=True)
        module = site.module or forward.module
        if site.direct or site.module:
            # A custom backward function, a hook, or a forward pass that is run again.
            return site._replace(module=module, backward=True)
        return CallSite(forward.line, forward.caller, module, False, True)

    def _walk(self) -> CallSite:
        line = caller = None
        direct, ours, modules = True, False, []
        # The watcher's own frames end at the mode's.
        for frame in itertools.dropwhile(lambda f: f.f_code.co_filename != watch.__file__, _frames()):
            code = frame.f_code
            if code is _CALLS_MODULE:
                modules.append(frame.f_locals["self"])
            elif caller is None:
                owner = _owner(code.co_filename)
                if owner >= _INSTALLED:
                    line = line or SourceLine(code.co_filename, frame.f_lineno)
                    caller = SourceLine(code.co_filename, frame.f_lineno) if owner == _USER else None
                elif line is None:
                    direct, ours = direct and owner != _TORCH, ours or owner == _OURS
        module = self._path(modules) if modules else None
        return CallSite(line, caller, module, direct and line is not None, False, ours)

    def _path(self, modules: list[Module]) -> str:
        """`modules` are being called, the innermost first."""
        paths = self._paths
        if id(modules[-1]) not in paths:
            self._name(modules[-1], type(modules[-1]).__name__, "")
        if id(modules[0]) not in paths:
            # It is not registered with the module that calls it.
            path = f"{self._path(modules[1:])}.{type(modules[0]).__name__}"
            self._name(modules[0], path, f"{path}.")
        return paths[id(modules[0])][1]

    def _name(self, root: Module, own: str, prefix: str) -> None:
        paths = self._paths
        for name, module in root.named_modules():
            path, forget = prefix + name if name else own, functools.partial(paths.pop, id(module))
            paths[id(module)] = weakref.ref(module, forget), path
            for parameter in module._parameters.values():
                if type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided:
                    self._parameters.set(parameter, path)
