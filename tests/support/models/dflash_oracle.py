"""DFlash2 for one sequence in plain float32, with no cache, straight from a checkpoint's tensors."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file


class DFlashOracle:
    def __init__(self, folder, target):
        """`target` is transformers' model."""
        document = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
        self.config = document | document["dflash_config"]
        self.weights = {name: tensor.float() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}
        self.target, self.text = target, getattr(target.model, "language_model", target.model)
        self.largest_residual = 0.0

    @torch.no_grad()
    def inputs(self, tokens):
        """The concatenated taps of all tokens but the last, and the embeddings of the block that the last anchors."""
        states = self.text(input_ids=torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = [tokens[-1], *[self.config["mask_token_id"]] * (self.config["block_size"] - 1)]
        taps = torch.cat([states[layer + 1][0] for layer in self.config["target_layer_ids"]], dim=1)
        return taps, self.text.embed_tokens(torch.tensor(block))

    @torch.no_grad()
    def __call__(self, tokens):
        """The block's hidden states, and its greedy drafts."""
        taps, x = self.inputs(tokens)
        context = self._norm(self._linear(taps, "fc"), "hidden_norm")
        for layer in (f"layers.{index}" for index in range(self.config["num_hidden_layers"])):
            for norm, conv, sublayer in (
                ("input_layernorm", "attention_conv", self._attention),
                ("post_attention_layernorm", "mlp_conv", self._mlp),
            ):
                normed = self._norm(x, f"{layer}.{norm}")
                inner = sublayer(self._conv(normed, normed, f"{layer}.{conv}", 0), context, layer)
                x = x + self._conv(inner, normed, f"{layer}.{conv}", 1)
        self.largest_residual = max(self.largest_residual, float(x.abs().max()))
        hidden, chain = self._norm(x, "norm"), [tokens[-1]]
        before, after = (self.weights[f"candidate_selector.{side}_codebook"] for side in ("predecessor", "successor"))
        for row in hidden[1:]:
            logits, candidates = self.target.lm_head(row).topk(self.config["selector_top_k"])
            edges = after[candidates] @ (before[chain[-1]] * self._linear(row, "candidate_selector.hidden_projection"))
            chain.append(int(candidates[(logits + edges).argmax()]))
        return hidden, chain[1:]

    def _attention(self, x, context, layer):
        dim, name, everything = self.config["head_dim"], f"{layer}.self_attn", torch.cat((context, x))
        positions = torch.arange(len(everything))
        q, k, v = (self._linear(everything, f"{name}.{one}_proj").unflatten(1, (-1, dim)) for one in "qkv")
        angles = positions[:, None, None] * self.config["rope_parameters"]["rope_theta"] ** (
            -torch.arange(0, dim, 2) / dim
        )
        rotated = []
        for heads, norm in ((q, "q_norm"), (k, "k_norm")):
            turned = torch.complex(*self._norm(heads, f"{name}.{norm}").chunk(2, dim=2)) * torch.exp(1j * angles)
            rotated.append(torch.cat((turned.real, turned.imag), dim=2).transpose(0, 1))
        near = (positions[len(context) :, None] - positions).abs() < self.config["sliding_window"]
        mixed = F.scaled_dot_product_attention(
            rotated[0][:, len(context) :], rotated[1], v.transpose(0, 1), near, enable_gqa=True
        )
        return self._linear(mixed.transpose(0, 1).flatten(1), f"{name}.o_proj")

    def _mlp(self, x, context, layer):
        gate, up = (self._linear(x, f"{layer}.mlp.{one}_proj") for one in ("gate", "up"))
        return self._linear(F.silu(gate) * up, f"{layer}.mlp.down_proj")

    def _conv(self, y, normed, name, side):
        taps = self.config["conv_kernel_size"]
        own = self._linear(normed, f"{name}.kernel_projection").view(len(y), 2, taps, -1)[:, side]
        weights = self.weights[f"{name}.base_kernel"][side] + own.repeat_interleave(self.config["conv_group_size"], 2)
        return sum(weights[:, tap] * F.pad(y, (0, 0, tap, 0))[: len(y)] for tap in range(taps))

    def _linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"])

    def _norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config["rms_norm_eps"])
