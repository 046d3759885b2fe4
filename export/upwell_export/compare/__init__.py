"""`upwell compare`: variants of a model side by side."""
