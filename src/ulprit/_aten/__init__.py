"""What is known of PyTorch's ops, and the means to watch them run.

It needs only PyTorch and the standard library, so that `drift` can run it in any interpreter.
"""
