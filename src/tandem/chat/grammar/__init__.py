"""Structured output and tool calls, enforced with llguidance."""
