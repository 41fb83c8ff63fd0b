"""HTTP: the OpenAI, Anthropic and OVMS routes over one internal request."""
