"""What a judgement gives back. Every result is frozen, holds no tensors, and converts to JSON."""
