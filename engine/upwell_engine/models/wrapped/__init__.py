"""Architectures that have no family of ours, run through transformers' own modules."""
