"""`upwell bench`: standard workloads, measured against Upwell or an OpenAI-style server."""
