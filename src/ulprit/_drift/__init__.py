"""Recording a script's ops, and comparing two recordings.

`recorder`, `tape` and `environment` also run in other interpreters, which may have nothing but PyTorch.
So this file imports nothing.
"""
