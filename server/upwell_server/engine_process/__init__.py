"""The engine's own process, and the link that each Triton model keeps to it."""
