"""Chunk reuse and compressed contexts. Both run the model outside vLLM's own pass, while their request waits."""
