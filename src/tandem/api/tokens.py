"""Serves the routes that tokenize and detokenize, in vLLM's format and in OVMS's."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from tandem.api.bodies import described
from tandem.api.defaults.sampling import check_token_ids
from tandem.api.errors import json_response
from tandem.api.fields import GenerationFields, Positive
from tandem.api.logprobs import LogprobWriter
from tandem.api.openai.chat_request import ChatFields, ChatMessage, read_conversation
from tandem.api.preprocess import MAX_TOKENIZED
from tandem.api.service import ServiceDep
from tandem.chat.memory_budget import Charge
from tandem.errors import RequestError

router = APIRouter()


class TokenizeRequest(ChatFields, kw_only=True):
    """The body of vLLM's /tokenize: a raw prompt, or messages for the chat template."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(GenerationFields, kw_only=True):
    """The body of vLLM's /detokenize."""

    tokens: list[int]


class OvmsTokenizeRequest(GenerationFields, kw_only=True):
    """The body of OVMS's /v3/tokenize."""

    text: str | list[str]
    add_special_tokens: bool | None = None
    max_length: Positive | None = None
    pad_to_max_length: Literal[False] | None = None


@router.post("/tokenize", openapi_extra=described(TokenizeRequest))
async def tokenize(request: Request, service: ServiceDep) -> Response:
    def work(body: TokenizeRequest, charge: Charge) -> Response:
        service.model_name(body.model)
        source = body.prompt if body.messages is None else read_conversation(body, body.messages)
        if source is None:
            raise RequestError("Send a `prompt` or `messages`.", param="prompt")
        tokens = service.preprocessor.count(source, body, charge, body.add_special_tokens is not False)
        reply: dict[str, Any] = {"count": len(tokens), "max_model_len": service.engine.max_model_len, "tokens": tokens}
        bytes_per_token = 128 if body.return_token_strs else 16
        charge.add(bytes_per_token * len(tokens), "its reply")
        names = None
        if body.return_token_strs:
            names = list(map(LogprobWriter(service.preprocessor.tokenizer).name, tokens))
        return json_response(reply | {"token_strs": names})

    return await service.with_body(request, TokenizeRequest, work)


@router.post("/detokenize", openapi_extra=described(DetokenizeRequest))
async def detokenize(request: Request, service: ServiceDep) -> Response:
    def work(body: DetokenizeRequest, charge: Charge) -> Response:
        service.model_name(body.model)
        check_token_ids(body.tokens, service.config.vocab_size, "tokens")
        return json_response({"prompt": service.preprocessor.need_tokenizer().decode(body.tokens, charge)})

    return await service.with_body(request, DetokenizeRequest, work)


@router.get("/tokenizer_info")
async def tokenizer_info(service: ServiceDep) -> Response:
    service.preprocessor.need_tokenizer()
    return json_response(service.preprocessor.tokenizer_info)


@router.post("/v3/tokenize", openapi_extra=described(OvmsTokenizeRequest))
async def tokenize_for_ovms(request: Request, service: ServiceDep) -> Response:
    def work(body: OvmsTokenizeRequest, charge: Charge) -> Response:
        service.model_name(body.model)
        lists: list[list[int]] = []
        total = 0
        texts = [body.text] if isinstance(body.text, str) else body.text
        for text in texts:
            tokens = service.preprocessor.count(text, body, charge, body.add_special_tokens is not False)
            lists.append(tokens[: body.max_length])
            total += len(tokens)
            if total > MAX_TOKENIZED:
                raise RequestError(f"The texts are over {MAX_TOKENIZED:,} tokens long. Send fewer.", param="text")
        return json_response({"tokens": lists[0] if isinstance(body.text, str) else lists})

    return await service.with_body(request, OvmsTokenizeRequest, work)
