"""Counts the graph segments that a rank captures, since each segment takes memory in the card's driver.

A graph is one segment, and one more for each graph break. On a *segmented* link, every exchange is a graph break. So is
every attention call, if no attention kernel can be captured, as on a machine without a compiler.
"""

from dataclasses import dataclass

from tandem.contracts.model_config import ModelConfig
from tandem.contracts.shard import Shard
from tandem.contracts.step import Capacity

SEGMENT_BYTES = 1280 << 10
"""The driver's memory for one segment. Intel's driver gives each a command buffer of 1 MiB, and some smaller heaps."""
SEGMENTED_LINK_LIMIT = 1200
"""The most segments that a rank holds on a segmented link."""


@dataclass(frozen=True)
class SegmentCounter:
    """Predicts the number of segments in one rank's graphs."""

    config: ModelConfig
    shard: Shard
    segmented_link: bool
    attention_breaks: bool

    def total(self, capacity: Capacity) -> int:
        return self.decodes(capacity) + self.prefills(capacity)

    def decodes(self, capacity: Capacity) -> int:
        """Return the segments of all decode shapes."""
        return sum(self.decode(capacity.depths_for(shape.sequences)) for shape in capacity.decode_shapes)

    def prefills(self, capacity: Capacity) -> int:
        """Return the segments of all prefill graphs, and of the graph that commits drafts for a snapshot."""
        commits = 1 if capacity.snapshots and self.config.deltanet else 0
        return len(capacity.prefill_graph_rows) * self.layers() + commits

    def layers(self) -> int:
        """Return the segments of one pass through the rank's layers, which is all that a prefill graph holds."""
        kinds = self.config.layers[self.shard.layers.start : self.shard.layers.stop]
        return 1 + self._breaks(exchanges=2 * len(kinds), attentions=kinds.count("attention"))

    def decode(self, depths: tuple[int, ...]) -> int:
        """Return the segments of one decode shape: its graph of the layers, and a graph of sampling for each depth."""
        segments = self.layers()
        if self.shard.is_first:
            segments += self._breaks(exchanges=1, attentions=0)  # The embedding.
        if self.shard.is_last:
            segments += sum(self._sampling(depth) for depth in depths)
        return segments

    def _sampling(self, depth: int) -> int:
        # The exchange of the logits counts on every link, because `shm-polling` leaves a large part to the host.
        segments = 2 if self.shard.tp_size > 1 else 1
        if self.config.dflash and self.shard.draft:
            layers = self.config.dflash.layers
            exchanges = 2 + (2 * layers if self.shard.draft.is_split else 0)  # Two are for embeddings and candidates.
            if depth:
                segments += self._breaks(exchanges, attentions=layers)
        elif self.config.has_mtp:
            # Each pass of the head embeds its tokens and runs one layer. At depth 0 the head only embeds.
            segments += self._breaks(exchanges=max(3 * depth, 1), attentions=depth)
        return segments

    def _breaks(self, exchanges: int, attentions: int) -> int:
        breaks = attentions if self.attention_breaks else 0
        if self.segmented_link:
            breaks += exchanges
        return breaks
