"""The `ulprit` command."""

from ulprit._cli.dispatch import main as main
