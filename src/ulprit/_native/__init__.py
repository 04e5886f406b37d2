"""The compiled loops. Call them through `_native.core`, so that tests can switch the instruction set."""

from ulprit._native.loading import KINDS as KINDS
from ulprit._native.loading import Codec as Codec
from ulprit._native.loading import available as available
from ulprit._native.loading import codec as codec
from ulprit._native.loading import core as core
