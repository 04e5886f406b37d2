"""Errors for misuse, and for a check that cannot go on. A failed check raises an AssertionError."""


class UsageError(ValueError):
    """ulprit was called wrongly, or was given input that it cannot read. The command exits with 2."""


class UnsupportedTypeError(UsageError, TypeError):
    """A value is of a type that ulprit does not take."""


class DeclinedError(Exception):
    """Raised by a kernel's wrapper for an input that the kernel does not claim to take."""


class UnfollowableError(Exception):
    """The exact value of the reference cannot be known. The message completes "The reference"."""


class DeviceDiedError(Exception):
    """A kernel left its device unusable, as an illegal memory access does. Nothing more can run on it."""
