"""One stage in this process, driven by hand-made plans."""

import gc
from dataclasses import replace

import torch

from benchmarks.support.lone_rank import lone_rank, prepare_unprobed
from tandem.contracts.request import Sampling
from tandem.contracts.step import PAGE_TOKENS, Admission, Chunk, Decode, PageTableUpdate, StepPlan
from tandem.settings import EngineSettings
from tests.support.models.checkpoints import oracle, oracle_logits
from tests.support.threaded_ranks import ThreadedRanks

VOCAB, DEPTH, SLOTS, PAGES = 384, 3, 2, 8
EXACT = {"atol": 2e-4, "rtol": 0}
GREEDY = Sampling(logprobs=VOCAB)


class Rig:
    def __init__(self, folder, depth=DEPTH, **more):
        length = PAGES * PAGE_TOKENS
        settings = EngineSettings(str(folder), devices=("cpu",), dtype="float32", num_speculative_tokens=depth)
        settings = replace(settings, max_model_len=length, max_num_seqs=SLOTS, kv_cache_tokens=SLOTS * length, **more)
        deployment = prepare_unprobed(settings)
        self.folder, self.model = folder, oracle(folder)
        self.rank = ThreadedRanks(deployment) if deployment.tp_size > 1 else lone_rank(deployment)
        self.depth = depth if self.rank.drafter else 0
        gc.unfreeze()

    @torch.inference_mode()
    def step(self, **orders):
        outputs = self.rank.step(StepPlan(0, depth=self.depth, **orders))().outputs
        assert all(output.finite for output in outputs)
        return outputs

    @torch.inference_mode()
    def fill_pools_with_nan(self):
        state = self.rank.state
        recurrent = [pool for gdn in state.gdn_states for pool in (gdn.state, gdn.input_ring, gdn.gate_ring)]
        for pool in [
            *(pool for name, pool in state.slots.items() if name.startswith(("mtp.", "dflash."))),
            *recurrent,
            *state.pages.values(),
        ]:
            pool.fill_(torch.nan)


class Run:
    """One sequence. Row i of `logprobs` is the distribution of `tokens[i + 1]`."""

    def __init__(self, rig, prompt, sampling=GREEDY, slot=0, images=(), continued_tokens=0):
        self.rig, self.slot, self.tokens, self.prompt_length = rig, slot, list(prompt), len(prompt)
        self.position, self.rows, self.drafts = 0, [], []
        self.pages = list(range(slot, SLOTS * PAGES, SLOTS))[::-1]
        admission = Admission(
            slot, sampling, len(prompt), PAGES * PAGE_TOKENS, list(prompt), list(images), continued_tokens
        )
        rig.step(admissions=[admission], page_table_updates=[PageTableUpdate(slot, 0, self.pages)])

    @property
    def output(self):
        return self.tokens[self.prompt_length :]

    @property
    def logprobs(self):
        return torch.tensor([[value for _, value in sorted(row.top)] for row in self.rows])

    def next_chunk(self, length, pixels=None):
        start, self.position = self.position, self.position + length
        return Chunk(
            self.slot, start, self.tokens[start : self.position], pixels or {}, VOCAB, self.tokens[self.position]
        )

    def prefill(self, length=None, pixels=None):
        [output] = self.rig.step(chunks=[self.next_chunk(length or self.prompt_length - 1, pixels)])
        self.rows += output.logprobs
        return self

    def verify(self, drafts=()):
        return self._decode(Decode(self.slot, len(drafts), self.position, [*self.tokens[self.position :], *drafts]))

    def generate(self, count):
        """Device-fed decodes, which verify the MTP head's own drafts."""
        self.verify()
        while len(self.output) < count:
            self._decode(Decode(self.slot, self.rig.depth))
        return self

    def generate_without_drafts(self, count):
        for _ in range(count):
            self.verify()
        return self

    def force(self, pattern, answer):
        """Verifies drafts that agree with `answer` just where the pattern says."""
        coming = answer[len(self.output) :]
        drafts = [token if right else (token + 1) % VOCAB for token, right in zip(coming, pattern, strict=False)]
        assert self.verify(drafts) == coming[: [*pattern, False].index(False) + 1]

    def assert_matches_transformers(self, images=()):
        expected = oracle_logits(self.rig.model, self.tokens[:-1], images).log_softmax(-1)
        torch.testing.assert_close(self.logprobs, expected, **EXACT)

    def _decode(self, decode):
        [output] = self.rig.step(decodes=[decode])
        return self.take(output)

    def take(self, output):
        self.tokens += output.tokens
        self.rows += output.logprobs
        self.position, self.drafts = len(self.tokens) - 1, output.drafts
        return output.tokens
