"""Testing a sampler's draws against the distribution that it claims."""

from ulprit._samplers.check import check_sampler

__all__ = ["check_sampler"]
