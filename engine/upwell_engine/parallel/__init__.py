"""Tensor parallel. Rank 0 is the engine; every other rank is a process that repeats its forward passes."""
