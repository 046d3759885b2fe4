"""What the Triton models share. It runs inside Triton's Python stub, and never imports torch."""
