"""Tells the client of a route that other servers have, and Tandem does not, what to do instead."""

_OTHER_SERVER = "Run such a model in another server, such as llama.cpp or OpenVINO Model Server, and send these there."
_ADVICE = (
    (("embeddings", "embedding", "embed", "pooling"), f"Tandem does not serve embeddings. {_OTHER_SERVER}"),
    (("rerank", "reranking", "score", "classify"), f"Tandem does not rerank or classify. {_OTHER_SERVER}"),
    (("audio", "images", "videos", "moderations"), f"Tandem generates only text. {_OTHER_SERVER}"),
    (
        ("load_lora_adapter", "unload_lora_adapter", "lora-adapters"),
        "Tandem does not load LoRA adapters. Merge the adapter into its base model, for example with PEFT's "
        "merge_and_unload, and serve the merged folder.",
    ),
    (("files", "uploads", "vector_stores"), "Tandem stores no files. Send a file inline, as a part of a message."),
    (("batches",), "Tandem has no batch jobs. Send the requests at once, or use /v1/chat/completions/batch."),
    (("api",), "This is a route of Ollama. Choose the client's OpenAI-compatible provider, with this address and /v1."),
    (("completion",), "This is a route of llama.cpp. Use /v1/completions."),
)


def advice_for(path: str) -> str:
    """Return what to do about a request to `path`, for which there is no route."""
    parts = [part for part in path.split("/") if part not in ("", "v1", "v2", "v3")]
    for names, advice in _ADVICE:
        if parts and parts[0] in names:
            return advice
    return "/openapi.json lists the routes."
