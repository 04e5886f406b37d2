"""`probe`: measuring the arithmetic of a black-box sum."""

from ulprit._probe.probing import probe as probe
from ulprit._probe.result import Arithmetic as Arithmetic
