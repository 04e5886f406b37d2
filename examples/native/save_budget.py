"""The only step that needs PyTorch: derive the budget of a row sum, and save it with its inputs."""

import torch

import ulprit


def reference(x):
    return x.float().sum(-1).to(x.dtype)


torch.manual_seed(0)
ulprit.budget(reference, (torch.randn(64, 1024).half(),)).save("row_sums.safetensors")
