"""OpenAI's chat, completions and responses routes."""
