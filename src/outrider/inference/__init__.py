"""Generating responses: the built-in engine, `generate`, vLLM and OpenAI-compatible servers."""
