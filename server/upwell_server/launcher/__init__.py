"""Runs Triton Server as a child of `upwell serve`, and leaves nothing behind when it stops."""
