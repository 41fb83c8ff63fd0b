"""transformers on the same device: prefill and decode rates, as JSON."""

import argparse
import json
import time

import torch
import transformers


def build(model: str, dummy: bool, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    if not dummy:
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    config = transformers.AutoConfig.from_pretrained(model).get_text_config()
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


@torch.inference_mode()
def rates(network: torch.nn.Module, device: torch.device, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """A bare greedy loop, which is quicker than `generate`."""

    def advance(tokens: torch.Tensor, cache: object) -> tuple[torch.Tensor, object]:
        output = network(input_ids=tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return torch.tensor([[output.logits[0, -1].argmax().item()]], device=device), output.past_key_values

    prompt = torch.randint(100, min(network.config.vocab_size, 30_000), (1, prompt_tokens), device=device)
    advance(*advance(prompt[:, :128], None))
    began = time.perf_counter()
    state = advance(prompt, None)
    prefilled = time.perf_counter()
    for _ in range(new_tokens):
        state = advance(*state)
    return {"prefill": prompt_tokens / (prefilled - began), "decode": new_tokens / (time.perf_counter() - prefilled)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dummy", action="store_true", help="Random 16-bit weights of the config's shape")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--prompt-tokens", type=int, default=8063)
    parser.add_argument("--new-tokens", type=int, default=16)
    options = parser.parse_args()
    dtype = torch.float32 if options.device.type == "cpu" else torch.bfloat16
    network = build(options.model, options.dummy, options.device, dtype).eval()
    figures = rates(network, options.device, options.prompt_tokens, options.new_tokens)
    print(json.dumps({**figures, "version": transformers.__version__}))


if __name__ == "__main__":
    main()
