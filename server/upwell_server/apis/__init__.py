"""The APIs that Upwell speaks, each in a file or folder of its own. They need no web framework."""
