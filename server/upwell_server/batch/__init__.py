"""Batch jobs: a file of prompts in, a file of answers out. docs/guides/batch.md is the manual."""
