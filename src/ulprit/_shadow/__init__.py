"""Shadow execution: record a reference's ops once, then replay them in float64, with or without noise.

Every use of PyTorch's private interfaces belongs in this package.
"""
