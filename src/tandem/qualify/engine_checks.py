"""Checks of the engine: the same right text whatever the prompt's length, the company it keeps, or the cache."""

import random

from tandem.qualify import prompts
from tandem.qualify.client import LONG_WAIT
from tandem.qualify.reply import CHAT, RAW, Call, Fault, Reply
from tandem.qualify.session import Acceptance, CheckEnded, Match, Outcome, Session

REPEATS = 3
DEFAULT_CONTEXT = 32_768
SLOW_PROMPT_SECONDS = 8.0
"""Unless a length was asked for, prompts stop doubling once one takes this long."""
_COUNTING = ", ".join(str(number) for number in range(1, 40))
_SPECULATION = "vllm:spec_decode_num_"


async def known_chat(session: Session) -> Outcome:
    for call, reply in await session.judge.calibrate():
        if prompts.is_right(call, reply):
            session.known.append(call)
        await session.watch(call, reply)
    if not session.known:
        return "FAIL", "wrong answer: every known answer was wrong from the start"
    return await _repeat_known(session, CHAT, session.judge.baseline.wrong_from_start)


async def known_raw(session: Session) -> Outcome:
    wrong = []
    for call in prompts.raw_probes():
        if prompts.is_right(call, await session.ask(call, optional="raw completions")):
            session.known.append(call)
        else:
            wrong.append(call.name)
    return await _repeat_known(session, RAW, wrong)


async def _repeat_known(session: Session, route: str, wrong: list[str]) -> Outcome:
    calls = [call for call in session.known if call.route == route]
    for turn in range(1, REPEATS):
        for call in calls:
            await session.ask(call.amended(stream=turn % 2 == 0), known=True)
    held = f"{len(calls)} answers right {REPEATS} times each, streamed and whole"
    if wrong:
        return "NOT RUN", f"wrong from the start, which may be the model's own doing: {', '.join(wrong)}; {held}"
    return "PASS", held


async def known_again(session: Session) -> Outcome:
    if not session.known:
        return "NOT RUN", "no answer was right at the start"
    for call in session.known:
        await session.ask(call, known=True)
    if fault := await session.endpoint.health():
        return "FAIL", str(fault)
    return "PASS", f"{len(session.known)} answers still right, and the health check passes"


async def short_prompts(session: Session) -> Outcome:
    """Check very short prompts.

    They go wrong if a server takes them for a decode step, or lets them inherit a slot's old state.
    """
    first = {}
    for characters in range(1, 61):
        call = prompts.raw(f"prompt of {characters} characters", _COUNTING[:characters], 8)
        reply = await session.ask(session.fresh(call), optional="raw completions" if characters == 1 else None)
        if reply.prompt_tokens is None:
            return "NOT RUN", "the server reports no usage, so the prompts' lengths are unknown"
        if reply.prompt_tokens > 20:
            break
        first[reply.prompt_tokens] = (call, reply)
    if len(first) < 15:
        return "NOT RUN", f"by the server's usage, only {len(first)} lengths from 1 to 20 tokens could be made"
    matches = []
    for call, reply in reversed(first.values()):
        again = await session.ask(session.fresh(call))
        matches.append(await session.require_same(call, reply, again, "after another request", strict=False))
    return _agreement(matches, f"after different requests, for prompts of {min(first)} to {max(first)} tokens")


async def long_context(session: Session) -> Outcome:
    ladder = prompts.context_ladder(session.server.usable_context(session.plan.max_context or DEFAULT_CONTEXT))
    for tokens in ladder:
        reply = await _find_code(session, tokens, 0.5)
        session.recalled = tokens
        if not session.plan.max_context and reply.ended - reply.started > SLOW_PROMPT_SECONDS:
            break
    for depth in (0.1, 0.9):
        await _find_code(session, tokens, depth)
    detail = f"a code found at each doubling, and early, midway and late in {reply.prompt_tokens or tokens:,} tokens"
    return "PASS", detail + ("" if tokens == ladder[-1] else "; longer prompts are slow here and need --max-context")


async def _find_code(session: Session, tokens: int, depth: float) -> Reply:
    call = prompts.recall(tokens, random.Random(tokens + int(10 * depth)), depth)
    reply = await session.ask(call, optional=f"a prompt of {tokens:,} tokens (lower --max-context)")
    if prompts.is_right(call, reply):
        return reply
    detail = f"the code was lost {depth:.0%} of the way into {reply.prompt_tokens or tokens:,} tokens"
    detail += f", after being found in about {session.recalled:,}" if session.recalled else ""
    theirs = await session.reference.send(call, LONG_WAIT) if session.reference else None
    if session.plan.require_recall or (theirs and prompts.is_right(call, theirs)):
        raise session.failure(Fault("wrong answer", detail), call, reply)
    raise CheckEnded("NOT RUN", f"{detail}; this may be the model's own limit (see --require-recall and --reference)")


async def chunk_tails(session: Session) -> Outcome:
    """Lengths just past a multiple of 64, and just past a power of two, where a prefill's last chunk is tiny."""
    bases = sorted({128, 256, min(8192, 2 ** (max(256, session.recalled * 3 // 4).bit_length() - 1))})
    lengths = []
    for base in bases:
        sample = await session.ask(session.fresh(prompts.recall(base - 7, random.Random(base))))
        if sample.prompt_tokens is None:
            return "NOT RUN", "the server reports no usage, so the prompts' lengths are unknown"
        size = base - 7 - round((sample.prompt_tokens - base + 7) * (base - 7) / sample.prompt_tokens)
        sample = await session.ask(session.fresh(call := prompts.recall(size, random.Random(base))))
        known = bool(session.recalled) and prompts.is_right(call, sample)
        short_by = -(sample.prompt_tokens or 0) % 64
        for tail in range(1, 5):
            padded = prompts.recall(size, random.Random(base), padding=short_by + tail)
            reply = await session.ask(session.fresh(padded))
            lengths.append(reply.prompt_tokens or 0)
            if known:
                await _require_known(session, padded, reply)
    awkward = sorted({length for length in lengths if 1 <= length % 64 <= 4})
    if len(awkward) < 4:
        return "NOT RUN", "this vocabulary did not give prompts that end 1 to 4 tokens past a multiple of 64"
    judged = "the code was found" if session.recalled else "the text is clean"
    return "PASS", f"{judged} in prompts of {', '.join(map(str, awkward))} tokens"


async def _require_known(session: Session, call: Call, reply: Reply) -> None:
    """Fail the check if the prompt's length has made the answer wrong.

    A small model misses now and then, so the length is blamed only if a slightly longer text is read rightly.
    """
    if prompts.is_right(call, reply):
        return
    for filler in ("The quiet owl watched the river. ", "The old horse crossed the bridge. " * 2):
        longer = call.amended(messages=[prompts.user(filler + call.body["messages"][0]["content"])])
        if not prompts.is_right(call, await session.ask(session.fresh(longer))):
            return
    detail = f"the code was lost in {reply.prompt_tokens} tokens and found in a few more or fewer"
    raise session.failure(Fault("wrong answer", detail), call, reply)


def _greedy_calls(session: Session) -> list[Call]:
    rng = random.Random(1)
    context = min(max(session.recalled, 256), 4096)
    return [prompts.count(40), prompts.recall(context, rng), prompts.repeat(56, rng), prompts.multiply(17, 23)]


async def streams(session: Session) -> Outcome:
    calls = _greedy_calls(session)
    alone = [await session.ask(session.fresh(call)) for call in calls]
    sizes = sorted({2, max(2, session.plan.streams)})
    matches = []
    for size in sizes:
        for start in (0, 2):
            chosen = [(start + index) % len(calls) for index in range(size)]
            replies = await session.ask_together([session.fresh(calls[index]) for index in chosen])
            for index, reply in zip(chosen, replies, strict=True):
                when = f"among {size} streams"
                matches.append(await session.require_same(calls[index], alone[index], reply, when, strict=False))
    return _agreement(matches, f"among {' and '.join(map(str, sizes))} streams as alone")


async def same_seed(session: Session) -> Outcome:
    call = prompts.story(42, 128)
    replies = [await session.ask(session.fresh(call)) for _ in range(REPEATS)]
    if "seed" in session.endpoint.refused_fields:
        return "NOT RUN", "the server does not take a seed"
    if len(hashes := dict.fromkeys(reply.digest for reply in replies)) > 1:
        return "FAIL", f"one seed gave {len(hashes)} texts in {REPEATS} runs: {', '.join(hashes)}"
    return "PASS", f"{replies[0].digest} in all {REPEATS} runs"


async def cache(session: Session) -> Outcome:
    context = min(max(session.recalled, 256), 8192)
    opening = prompts.recall(context * 3 // 4, random.Random(random.random()))
    turn = [prompts.assistant((await session.ask(opening)).text), prompts.user("Count from 1 to 20.")]
    follow_up = prompts.chat("a later turn", opening.body["messages"] + turn, 128, prompts.count(20).answer)
    matches, cached = [], 0
    for call in (opening, follow_up):
        hit, miss = await session.ask(call), await session.ask(session.fresh(call))
        if not hit.cached_tokens:
            return "NOT RUN", "the server reported no cached tokens: its cache is off, or it does not say"
        if (miss.cached_tokens or 0) >= hit.cached_tokens:
            return "NOT RUN", "the server ignores cache_salt, so a miss could not be forced"
        matches.append(await session.require_same(call, miss, hit, "on a cache hit"))
        cached += hit.cached_tokens
    return _agreement(matches, f"on a hit as on a miss, for a repeat and a later turn ({cached:,} tokens cached)")


async def reference(session: Session) -> Outcome:
    if session.reference is None:
        return "NOT RUN", "no --reference URL was given"
    calls = [*prompts.chat_probes(), *_greedy_calls(session)[:3], prompts.story(3, 128).amended(temperature=0)]
    matches = []
    for call in calls:
        theirs = await session.reference.send(call, LONG_WAIT)
        if theirs.failure:
            raise CheckEnded("NOT RUN", f"the reference failed: {theirs.failure}")
        matches.append(await session.require_same(call, theirs, await session.ask(call), "against the reference"))
    return _agreement(matches, "as the reference's")


def _agreement(matches: list[Match], how: str) -> Outcome:
    detail = f"{matches.count('same')} of {len(matches)} texts the same {how}"
    if "unexplained" in matches:
        return "NOT RUN", f"{detail}; without log-probabilities a near-tie cannot be told from a fault"
    return "PASS", detail + ("; the rest part at a near-tie" if "near-tie" in matches else "")


async def acceptance(session: Session) -> Outcome:
    texts = {
        "counting": prompts.count(60),
        "copying": prompts.repeat(70, random.Random(2)),
        "story, greedy": prompts.story(5).amended(temperature=0),
        "story, sampled": prompts.story(5),
    }
    for name, call in texts.items():
        before = await session.endpoint.metrics()
        if before.total(_SPECULATION + "drafts_total") is None:
            return "NOT RUN", "/metrics has no counters of drafted tokens"
        await session.ask(call)
        after = await session.endpoint.metrics()
        steps, drafted, accepted = (
            int((after.total(series) or 0) - (before.total(series) or 0))
            for series in (f"{_SPECULATION}{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens"))
        )
        old, new = (m.by_label(_SPECULATION + "accepted_tokens_per_pos_total", "position") for m in (before, after))
        if steps > 0 and drafted > 0:
            shares = [(new[at] - old.get(at, 0)) / steps for at in sorted(filter(str.isdigit, new), key=int)]
            session.acceptance.append(Acceptance(name, steps, drafted, accepted, shares))
    if not session.acceptance:
        return "NOT RUN", "the server drafted no tokens"
    detail = ", ".join(f"{study.accepted / study.drafted:.0%} in {study.text}" for study in session.acceptance)
    if max(study.accepted / study.steps for study in session.acceptance) < 0.3:
        return "FAIL", f"almost no draft is accepted, even in counting: {detail}"
    return "PASS", f"accepted: {detail}"
