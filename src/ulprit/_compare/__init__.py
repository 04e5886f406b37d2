"""Comparison under fixed tolerances: `assert_close` and `compare`."""

from ulprit._compare.closeness import assert_close as assert_close
from ulprit._compare.closeness import compare as compare
from ulprit._compare.result import Comparison as Comparison
from ulprit._compare.result import VacuousComparisonWarning as VacuousComparisonWarning
