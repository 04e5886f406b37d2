"""The rounding budget of a reference on given inputs, and the judgement of an output against it."""

from ulprit._budget.budget import Budget as Budget
from ulprit._budget.budget import load_budget as load_budget
