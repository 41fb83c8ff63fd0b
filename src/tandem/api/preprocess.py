"""Turns a `GenerateRequest` into requests for the engine, one for each choice.

The steps are: render the chat template, tokenize, load the images, fit the prompt to the context, and compile the
grammar. Any of these can block, so the preprocessor runs on a thread and never on the event loop.
"""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tandem.api.defaults.presets import Preset, read_preset
from tandem.api.defaults.sampling import SamplingPolicy, check_token_ids, choice_seed
from tandem.api.fields import MAX_CHOICES, GenerationFields, ImageSizes, first_given
from tandem.api.request import NO_LIMIT, ChoiceRequest, GenerateRequest, PromptSource
from tandem.chat import files
from tandem.chat.attachments import FileReader, with_text_parts, without_unreadable_images
from tandem.chat.conversation import Conversation, ToolChoice
from tandem.chat.effort import template_arguments
from tandem.chat.fill_in import FillIn, fill_in_end_tokens, fill_in_prompt
from tandem.chat.grammar.compiler import GrammarCompiler
from tandem.chat.grammar.constraint import AnswerConstraint
from tandem.chat.grammar.matcher import Matcher
from tandem.chat.images.cache import ImageCache
from tandem.chat.images.decode import LoadedImage
from tandem.chat.memory_budget import Charge
from tandem.chat.output.detokenizer import OutputOptions
from tandem.chat.output.echo import EchoPredictor
from tandem.chat.prompt import Prompt, PromptBuilder
from tandem.chat.template import CallFormat, ChatTemplate
from tandem.chat.tokenizer import Tokenizer, TooManyTokens
from tandem.checkpoint.source.choose import open_source
from tandem.contracts.model_config import ModelConfig, VisionConfig
from tandem.contracts.request import Request, Sampling
from tandem.errors import RequestError, TandemError
from tandem.settings import ServerSettings

log = logging.getLogger(__name__)

MAX_TOKENIZED = 2_000_000
"""The most tokens in a text that is only counted, or will be truncated. Such a text need not fit the context."""


class Preprocessor:
    """Prepares requests for the engine. It owns the tokenizer, the chat template, and the image and file caches."""

    def __init__(
        self, config: ModelConfig, folder: str, settings: ServerSettings, max_model_len: int, default_name: str
    ) -> None:
        """Load the model's tokenizer and template. `default_name` is the model name of a request that gives none."""
        self._default_name = default_name
        model = open_source(Path(folder))
        tokenizer_source = files.tokenizer_source(model, settings.tokenizer)
        ends = [token for token in tokenizer_source.end_tokens() if 0 <= token < config.vocab_size]
        self.eos_token_ids = tuple(dict.fromkeys([*config.eos_token_ids, *ends]))
        self._config = config = replace(config, eos_token_ids=self.eos_token_ids)
        self._settings = settings
        self._max_model_len = max_model_len
        self._policy = SamplingPolicy(model.generation_defaults(), config, settings)
        self._presets = {name: self._read_preset(name, given) for name, given in settings.model_presets}
        self.image_cache = ImageCache(settings)
        self._files = FileReader(2 * max_model_len)  # In English, this fills about half of the context.
        self.tokenizer: Tokenizer | None = None
        self._grammars: GrammarCompiler | None = None
        self._builder: PromptBuilder | None = None

        source = files.template_source(tokenizer_source, settings.chat_template)
        self.tokenizer_info = files.tokenizer_info(tokenizer_source, source)
        definition = tokenizer_source.tokenizer()
        try:
            template_arguments(settings.default_chat_template_kwargs, None, {})
        except RequestError as error:
            raise TandemError(f"--default-chat-template-kwargs: {error}") from error
        if not definition:
            return
        try:
            self.tokenizer = Tokenizer(definition, config.vocab_size, config.eos_token_ids)
        except Exception as error:  # The library raises no narrower type.
            raise TandemError(f"Cannot load {tokenizer_source.tokenizer_path}: {error}") from error
        self._grammars = GrammarCompiler(self.tokenizer, config.vocab_size, config.eos_token_ids)
        if source is not None:
            self._builder = PromptBuilder(
                self.tokenizer,
                ChatTemplate(source, files.named_tokens(tokenizer_source), self.tokenizer.escaper),
                settings.default_chat_template_kwargs,
                config.vision.image_token_id if config.vision else None,
                settings.max_images,
            )
            self._builder.template.check_argument_names(
                settings.default_chat_template_kwargs, "--default-chat-template-kwargs"
            )
            for name, preset in self._presets.items():
                self._builder.template.check_argument_names(preset.chat_template_kwargs or {}, f"--model-preset {name}")

    def _read_preset(self, name: str, given: dict[str, Any]) -> Preset:
        try:
            preset = read_preset(given)
            self._policy.biases(preset.logit_bias or {})
        except (ValueError, RequestError) as error:
            raise TandemError(f"--model-preset {name}: {error}") from error
        return preset

    def _preset_of(self, fields: GenerationFields) -> Preset | None:
        return self._presets.get(fields.model or self._default_name)

    def _with_arguments(self, conversation: Conversation, fields: GenerationFields) -> Conversation:
        """Return the conversation with the template arguments of the request's fields and of its model preset."""
        switches = {"enable_thinking": fields.enable_thinking, "preserve_thinking": fields.preserve_thinking}
        given = {name: value for name, value in (fields.chat_template_kwargs or {}).items() if value is not None}
        preset = self._preset_of(fields)
        return replace(
            conversation,
            effort=first_given(conversation.effort, fields.reasoning_effort),
            template_kwargs=switches | conversation.template_kwargs | given,
            template_defaults=preset.template_defaults(self._settings.default_chat_template_kwargs) if preset else None,
        )

    @property
    def template(self) -> ChatTemplate | None:
        return self._builder.template if self._builder else None

    @property
    def default_call_format(self) -> str | None:
        """Return the format of tool calls under the default template arguments, or None if tools are not taken."""
        builder = self._builder
        if builder is None or not builder.template.takes_tools:
            return None
        return builder.template.call_format(builder.arguments(Conversation([])))

    def describe_presets(self) -> dict[str, dict[str, bool]]:
        """Return the presets for `/status`. A client needs to know under which names the model thinks by default."""
        can_think = bool(self.template and self.template.thinks)
        described = {}
        for name, preset in self._presets.items():
            arguments = preset.template_defaults(self._settings.default_chat_template_kwargs)
            described[name] = {"thinking": can_think and arguments.get("enable_thinking", True)}
        return described

    def need_tokenizer(self) -> Tokenizer:
        """Return the tokenizer, or raise a 400 if the model has none."""
        if self.tokenizer is None:
            raise RequestError(
                "This model has no tokenizer.json. Send token ids to /v1/completions, or start with --tokenizer."
            )
        return self.tokenizer

    def choice_requests(self, generate: GenerateRequest, charge: Charge) -> list[ChoiceRequest]:
        """Return `n` requests for each prompt, in the order of the reply's choices."""
        if not 0 < len(generate.prompts) * generate.n <= MAX_CHOICES:
            raise RequestError(f"The number of prompts times `n` must be from 1 to {MAX_CHOICES}.", param="n")
        generate.fields.refuse_unsupported()
        if preset := self._preset_of(generate.fields):
            generate = preset.apply(generate)
        return [
            choice_request
            for source in generate.prompts
            for choice_request in self._choice_requests_for(generate, source, charge)
        ]

    def count(
        self, source: PromptSource, fields: GenerationFields, charge: Charge, add_special_tokens: bool
    ) -> list[int]:
        """Return the tokens of a prompt that will not be run. Its images are measured, but not decoded."""
        try:
            tokens = self._prompt(source, fields, charge, add_special_tokens, MAX_TOKENIZED, with_pixels=False).tokens
            if len(tokens) > MAX_TOKENIZED:
                raise TooManyTokens(len(tokens))
            return tokens
        except TooManyTokens as error:
            raise RequestError(f"The text is over {MAX_TOKENIZED:,} tokens long. Send it in parts.") from error

    def _choice_requests_for(
        self, generate: GenerateRequest, source: PromptSource, charge: Charge
    ) -> list[ChoiceRequest]:
        fields = generate.fields
        prompt = self._fitted_prompt(generate, source, charge)
        sampling = self._sampling(generate, source, prompt)
        limit = first_given(generate.max_tokens, generate.default_max_tokens, self._policy.defaults.max_new_tokens)
        if limit == NO_LIMIT:
            limit = None
        max_tokens = self._max_tokens(generate, limit, len(prompt.tokens))
        if sampling.min_tokens > max_tokens:
            raise RequestError(f"`min_tokens` is more than the {max_tokens} tokens allowed.", param="min_tokens")
        conversation = source if isinstance(source, Conversation) else None
        options = self._options(fields, conversation, prompt)
        matcher = self._matcher(generate, conversation, options)
        hidden = self._hidden_tokens(fields.skip_special_tokens, exact=bool(conversation or matcher))
        options = replace(options, hidden=hidden, schemas=matcher.schemas if matcher else None)
        if conversation and conversation.tool_choice.mode == "none" and conversation.available_tools:
            sampling = self._without_calls(sampling)
        budget = options.thinking_budget
        salt = fields.cache_salt or ""
        choice_requests = []
        for choice in range(generate.n):
            constraint = None
            if self._grammars and (matcher or (budget is not None and prompt.thinking != "closed")):
                own_matcher = matcher.deep_copy() if matcher else None
                constraint = AnswerConstraint(self._grammars.control_ids, prompt.thinking, budget, own_matcher)
            request = Request(
                prompt=prompt.tokens,
                max_tokens=max_tokens,
                sampling=replace(sampling, seed=choice_seed(sampling.seed, choice)),
                images=prompt.images,
                boundaries=prompt.boundaries,
                cache_salt=salt,
                prompt_logprobs=generate.prompt_logprobs,
                constraint=constraint,
                priority=fields.priority or 0,
                echo=EchoPredictor(self.need_tokenizer()) if conversation else None,
            )
            choice_requests.append(
                ChoiceRequest(
                    request,
                    options,
                    first_of_prompt=choice == 0,
                    scores_only=generate.max_tokens == 0,
                    shows_reasoning=fields.include_reasoning is not False,
                    limited_by_context=limit is None or limit > max_tokens,
                    line_limits=generate.line_limits,
                )
            )
        return choice_requests

    def _sampling(self, generate: GenerateRequest, source: PromptSource, prompt: Prompt) -> Sampling:
        fields, builder = generate.fields, self._builder
        thinking_is_off = False
        if isinstance(source, Conversation) and builder and builder.template.thinks and prompt.thinking == "closed":
            thinking_is_off = builder.arguments(self._with_arguments(source, fields)).get("enable_thinking") is False
        sampling = self._policy.resolve(fields, generate.logprobs, thinking_is_off)
        if isinstance(source, FillIn) and not fields.ignore_eos:
            ends = dict.fromkeys([*sampling.stop_token_ids, *fill_in_end_tokens(self.need_tokenizer())])
            return replace(sampling, stop_token_ids=tuple(ends))
        return sampling

    def _prompt(
        self,
        source: PromptSource,
        fields: GenerationFields,
        charge: Charge,
        add_special_tokens: bool,
        limit: int,
        with_pixels: bool = True,
    ) -> Prompt:
        """Tokenize a conversation, a fill-in request or a raw text. Token ids are taken as they are."""
        if isinstance(source, list):
            return Prompt(source)
        tokenizer = self.need_tokenizer()
        if isinstance(source, str):
            return Prompt(tokenizer.encode(source, add_special_tokens=add_special_tokens, limit=limit, charge=charge))
        if isinstance(source, FillIn):
            return fill_in_prompt(source, tokenizer, limit, charge)
        if fields.chat_template is not None:
            raise RequestError("A request cannot bring a template. Start with --chat-template.", param="chat_template")
        if self._builder is None:
            raise RequestError("This model has no chat template. Use /v1/completions, or start with --chat-template.")
        conversation = with_text_parts(
            self._with_arguments(source, fields), self._files, self._call_format(source, fields), charge
        )

        def load(urls: list[str]) -> list[LoadedImage]:
            return self.image_cache.load(urls, self._vision(fields.mm_processor_kwargs), limit, with_pixels, charge)

        try:
            return self._builder.build(conversation, load, limit, charge)
        except RequestError:
            # A client cannot fix a bad image in its history. Replace such images with notes, and try once more.
            check = None
            if self._config.vision:
                check = partial(self.image_cache.check, vision=self._vision(fields.mm_processor_kwargs), charge=charge)
            with_notes = without_unreadable_images(conversation, check, self._settings.max_images)
            if with_notes == conversation:
                raise
        return self._builder.build(with_notes, load, limit, charge)

    def _vision(self, sizes: ImageSizes | None) -> VisionConfig:
        """Return the vision config with the request's image sizes. A request cannot exceed the model's maximum."""
        vision = self._config.vision
        assert vision is not None
        if sizes:
            edges = sizes.size or {}
            smallest = (vision.patch_size * vision.merge_size) ** 2
            most = max(smallest, min(sizes.max_pixels or edges.get("longest_edge") or 2**31, vision.max_pixels))
            least = min(sizes.min_pixels or edges.get("shortest_edge") or vision.min_pixels, most)
            vision = replace(vision, min_pixels=least, max_pixels=most)
        return vision

    def _fitted_prompt(self, generate: GenerateRequest, source: PromptSource, charge: Charge) -> Prompt:
        """Build the prompt, and truncate it if the request asks for that with `truncate_prompt_tokens`."""
        keep = generate.fields.truncate_prompt_tokens
        limit = MAX_TOKENIZED if keep else self._max_model_len
        try:
            prompt = self._prompt(source, generate.fields, charge, generate.add_special_tokens, limit)
            if len(prompt.tokens) > MAX_TOKENIZED and keep:
                raise TooManyTokens(len(prompt.tokens))
        except TooManyTokens as error:
            raise self._overflow(f"The prompt is too long: it has at least {error.count} tokens.") from error
        if not prompt.tokens:
            raise RequestError("The prompt is empty.", param="prompt")
        check_token_ids(prompt.tokens, self._config.vocab_size, "prompt")
        if keep == -1:  # Keep as much as fits beside the answer.
            keep = self._max_model_len - max(generate.max_tokens or 1, 1)
            if keep < 1:
                raise self._overflow("`max_tokens` leaves no room for the truncated prompt. Lower it.")
        if not keep or len(prompt.tokens) <= keep:
            return prompt
        keeps_start = generate.fields.truncation_side == "right"
        cut = keep if keeps_start else len(prompt.tokens) - keep
        if any(image.start < cut < image.stop for image in prompt.images):
            raise RequestError("Truncating the prompt would cut an image in two.", param="truncate_prompt_tokens")
        if keeps_start:
            return Prompt(prompt.tokens[:cut], tuple(image for image in prompt.images if image.stop <= cut))
        images = tuple(replace(image, start=image.start - cut) for image in prompt.images if image.start >= cut)
        return Prompt(prompt.tokens[cut:], images, thinking=prompt.thinking)

    def _max_tokens(self, generate: GenerateRequest, limit: int | None, prompt_tokens: int) -> int:
        """Return the most tokens that the answer may have. Raises a 400 if the request does not fit the context."""
        room = self._max_model_len - prompt_tokens
        if room < 1:
            raise self._overflow(f"The prompt is too long: {prompt_tokens} tokens > {self._max_model_len - 1} maximum.")
        if limit is None:
            return room
        if generate.max_tokens is not None and generate.max_tokens > room and not generate.max_tokens_is_ceiling:
            raise self._overflow(
                f"However, you requested {prompt_tokens + generate.max_tokens} tokens ({prompt_tokens} in the prompt, "
                f"{generate.max_tokens} in the completion). Shorten the prompt or lower max_tokens."
            )
        return max(1, min(limit, room))

    def _overflow(self, detail: str) -> RequestError:
        # Agents look for these words to know that they must compact the conversation.
        message = f"This model's maximum context length is {self._max_model_len} tokens. {detail}"
        return RequestError(message, param="max_tokens", code="context_length_exceeded")

    def _options(self, fields: GenerationFields, conversation: Conversation | None, prompt: Prompt) -> OutputOptions:
        """Return the options for detokenizing and parsing the answer."""
        stops = tuple(filter(None, [fields.stop] if isinstance(fields.stop, str) else fields.stop or []))
        if stops:
            self.need_tokenizer()
        options = OutputOptions(
            stops=stops,
            include_stop=bool(fields.include_stop_str_in_output),
            min_tokens=fields.min_tokens or 0,
        )
        if conversation is None or self._builder is None:
            return options
        return replace(
            options,
            thinking=prompt.thinking,
            thinking_budget=None if fields.thinking_token_budget == -1 else fields.thinking_token_budget,
            is_turn=True,
            tools=() if conversation.tool_choice.mode == "none" else conversation.available_tools,
            call_format=self._call_format(conversation, fields),
            single_call=not conversation.tool_choice.parallel,
            starts_text=not conversation.continue_final_message,
        )

    def _hidden_tokens(self, skip_special: bool | None, exact: bool) -> frozenset[int]:
        """Return the tokens that are left out of the answer's text.

        `exact` is set for chats and grammars. There, a special token is text that the model quotes, so by default only
        the end tokens are hidden.
        """
        if self.tokenizer is None or skip_special is False:
            return frozenset()
        special = self.tokenizer.special_ids
        if exact and skip_special is None:
            return special.intersection(self._config.eos_token_ids)
        return special

    def _call_format(self, conversation: Conversation, fields: GenerationFields) -> CallFormat | None:
        if self._builder is None or not conversation.available_tools:
            return None
        return self._builder.template.call_format(self._builder.arguments(self._with_arguments(conversation, fields)))

    def _matcher(
        self, generate: GenerateRequest, conversation: Conversation | None, options: OutputOptions
    ) -> Matcher | None:
        """Compile the grammar for the request's output format and tools. Returns None if the answer is free text."""
        choice = conversation.tool_choice if conversation else ToolChoice()
        if choice.mode == "required" and not options.tools:
            raise RequestError("`tool_choice` asks for a call, but the request has no tools.", param="tool_choice")
        if not {tool.name for tool in options.tools}.issuperset(choice.names):
            raise RequestError("`tool_choice` names a tool that is not in `tools`.", param="tool_choice")
        if options.tools and self._builder and not self._builder.template.takes_tools:
            if choice.mode == "required":
                message = "This model's chat template cannot show it tools. Start with another --chat-template."
                raise RequestError(message, param="tool_choice")
            log.warning("The request's tools are left out: the chat template cannot show them to the model.")
        if generate.output:
            self.need_tokenizer()
        if self._grammars is None:
            return None
        guide_all = self._settings.guided_tools
        matcher = self._grammars.compile(generate.output, options.tools, choice, options.call_format, guide_all)
        if matcher and generate.fields.min_tokens:
            raise RequestError("`min_tokens` cannot be met under a grammar, which sets the end.", param="min_tokens")
        return matcher

    def _without_calls(self, sampling: Sampling) -> Sampling:
        """Forbid the token that starts a tool call.

        The tools stay in the prompt, so its cached prefix still matches.
        """
        call_start = self._grammars.control_ids.call_start if self._grammars else None
        if call_start is None:
            return sampling
        return replace(sampling, logit_bias=tuple((dict(sampling.logit_bias) | {call_start: -100.0}).items()))
