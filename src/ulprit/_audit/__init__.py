"""`audit`: judges each op of a running program on its actual inputs, and names the lines at fault."""

from ulprit._audit.context import Audit as Audit
from ulprit._audit.context import audit as audit
from ulprit._audit.results import Finding as Finding
