"""`stress`: search for the input that breaks a kernel."""

from ulprit._stress.entry import stress as stress
