"""Kernels with a known right answer: honest ones, and ones with one fault.

Honest kernels differ from their reference as real fused kernels do: another summation order, tiling, fewer
rounding steps, another formula. Labels are model-labelled, from the default contract and the table of causes.

Each set has its `CASES`. The rules are tuned on `core` and `more`, on `production` (the algorithms of
production kernels) and on `reported` (faults from public reports). `fresh` was written without sight of the
rules; docs/figures.md gives the score that they had on it unseen.
"""
