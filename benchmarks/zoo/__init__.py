"""Kernels with a known right answer: honest ones, and ones with one fault.

Honest kernels differ from their reference as real fused kernels do: another summation order, tiling, fewer
rounding steps, another formula. Labels are model-labelled, from the default contract and the table of causes.

There are three sets, each with its `CASES`: `core` and `more`, on which the rules are tuned, and `fresh`,
which was written without sight of the rules. docs/figures.md gives the score that they had on it unseen.
"""
