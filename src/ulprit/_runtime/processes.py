"""How a child process ended."""

import signal

# Those that a process brings on itself. Others come from outside, as SIGKILL does when memory runs out.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS")


def ending(status: int) -> str:
    """Completes "The process". `status` is a `returncode`."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def ended_itself(status: int) -> bool:
    return status >= 0 or any(-status == getattr(signal, name, None) for name in _FAULTS)
