"""Recording a script's ops, and comparing two recordings.

`recorder` and `store` also run in other interpreters, which may have nothing but PyTorch.
So this file imports nothing.
"""
