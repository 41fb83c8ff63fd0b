"""The HTTP layer. It reads OpenAI, Anthropic and OVMS requests into one internal form. Start with `service.py`."""
