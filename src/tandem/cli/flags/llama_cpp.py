"""Says what to write in place of llama.cpp's common flags. They are not accepted, since few mean quite the same."""

from tandem.errors import LOSSY_FIGURES

_SAMPLING = """Use --override-generation-config '{{"{}": VALUE}}'"""
_ADVICE = {
    "-m -hf -hfr --hf-repo": "Name the model first: `tandem serve FILE.gguf`, or `tandem serve owner/repo:Q4_K_M`",
    "-c --ctx-size": "Use --max-model-len, which is for each request and is not divided among them",
    "-np --parallel": "Use --max-num-seqs",
    "-b --batch-size -ub --ubatch-size": "Use --max-num-batched-tokens",
    "-a --alias": "Use --served-model-name",
    "-dev -mg --main-gpu": "Use --devices",
    "-sm --split-mode": "Use --pipeline-parallel-size N for `layer`, or --tensor-parallel-size N for `row`",
    "-ts --tensor-split": "Use --layer-partition, with each card's number of layers",
    "-ctk --cache-type-k -ctv --cache-type-v": f"Use --kv-cache-dtype fp8 (lossy: see {LOSSY_FIGURES})",
    "-cram --cache-ram": "Use --host-cache-gb",
    "--ctx-checkpoints": "Use --prefix-snapshots",
    "-md --model-draft": "Use --draft-model, or --mtp-file for a GGUF MTP head",
    "--draft-max --draft-n --spec-draft-n-max": "Use --num-speculative-tokens",
    "--chat-template-file": "Use --chat-template",
    "--chat-template-kwargs": "Use --default-chat-template-kwargs",
    "--reasoning-budget": """Use --default-chat-template-kwargs '{"enable_thinking": false}' for 0, or send """
    "thinking_token_budget in requests",
    "--no-mmproj": "Use --language-model-only",
    "--sleep-idle-seconds": "Use --idle-timeout",
    "--api-key-file": "Put the key in TANDEM_API_KEY",
    "--ssl-key-file": "Use --ssl-keyfile",
    "--ssl-cert-file": "Use --ssl-certfile",
    "--temp --temperature": _SAMPLING.format("temperature"),
    "--top-p": _SAMPLING.format("top_p"),
    "--top-k": _SAMPLING.format("top_k"),
    "--min-p": _SAMPLING.format("min_p"),
    "--presence-penalty": _SAMPLING.format("presence_penalty"),
    "--repeat-penalty": _SAMPLING.format("repetition_penalty"),
    "-n --n-predict --predict": _SAMPLING.format("max_new_tokens"),
    "-ngl --gpu-layers --n-gpu-layers": "Leave it out: every layer is on the cards",
    "--spec-type": "Leave it out: a model with an MTP head drafts by default",
    "-fa --flash-attn --jinja -cb --cont-batching --metrics -kvu --kv-unified --cache-prompt --reasoning-format": (
        "Leave it out: Tandem always does this"
    ),
    "-t --threads --mlock --no-mmap --cache-reuse --no-context-shift": "Leave it out: it has no counterpart",
}
LLAMA_CPP_ADVICE = {
    name: f"{name} is a flag of llama.cpp. {advice}" for names, advice in _ADVICE.items() for name in names.split()
}
