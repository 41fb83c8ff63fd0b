"""Text in and out: template, tokenizer, images, reasoning, tool calls and grammars."""
