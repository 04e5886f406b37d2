"""The pytest plugin proper. `_ulprit_pytest` loads each part only when a run needs it."""
