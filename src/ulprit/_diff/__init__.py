"""Comparing the tensors of two files, with no reference to say which is right."""

from ulprit._diff.comparison import diff as diff
from ulprit._diff.comparison import diff_failure as diff_failure
from ulprit._diff.comparison import diff_tensors as diff_tensors
from ulprit._diff.results import Diff as Diff
