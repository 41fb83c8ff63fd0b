"""Enforces structured output and tool calls with llguidance grammars."""
