"""Batch jobs: a file of prompts in, a file of answers out. docs/batch.md is the manual."""
