"""Moves traffic from one variant to another in judged steps."""
