"""Printing a command's result."""

import sys


def show(result: object, as_json: bool) -> None:
    from ulprit._results import plain

    # A name from a file may hold letters that the console's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    text = plain.to_json(result) if as_json else str(result)
    print(text.encode(encoding, "backslashreplace").decode(encoding))
