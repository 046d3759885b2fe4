"""An HTTP front for Triton servers that speaks OpenAI's, TGI's and Ollama's dialects, without torch."""
