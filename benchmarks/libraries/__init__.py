"""Real kernels from the wheels of Liger, FLA and torchao, each with its reference."""
