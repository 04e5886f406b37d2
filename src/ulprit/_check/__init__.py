"""`check` and `budget`."""

from ulprit._check.checking import Standard as Standard
from ulprit._check.checking import budget as budget
from ulprit._check.checking import check as check
from ulprit._check.checking import require_callable as require_callable
from ulprit._check.checking import require_seed as require_seed
