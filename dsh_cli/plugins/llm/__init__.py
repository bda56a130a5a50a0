"""The model adapter for DeepSeek and other OpenAI-compatible servers."""
