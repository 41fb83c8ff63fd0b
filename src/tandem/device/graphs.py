"""Captures device work once as piecewise graphs, and replays those graphs.

Work that cannot be captured, such as an exchange that waits on the host, is a graph break: the graph becomes segments
with that work between them. So tensor parallel keeps its graphs on any link.
"""

import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from tandem.device.accelerator import Accelerator


class Graph:
    """Captured device work: segments, with an eager operation between each two."""

    def __init__(
        self,
        accelerator: Accelerator,
        segments: list[Any],
        eager_ops: list[Callable[[], object]],
        prelude: list[Callable[[], None]],
    ) -> None:
        self._prelude = prelude
        self._accelerator = accelerator
        self._segments = segments
        self._eager_ops = eager_ops
        self._replays = 0

    @property
    def num_segments(self) -> int:
        return len(self._segments)

    def replay(self) -> None:
        period = self._accelerator.replays_before_renewal
        if period and self._replays % period == 0:
            self._accelerator.synchronize()
            for segment in self._segments:
                segment.instantiate()
        self._replays += 1
        for call in self._prelude:
            call()
        for segment, eager_op in zip(self._segments, self._eager_ops, strict=False):
            segment.replay()
            eager_op()
        self._segments[-1].replay()


class GraphCapturer:
    """Its graphs share one memory pool, so whatever must outlast a replay belongs in tensors made beforehand."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._pool: Any = None
        self._stream: Any = None
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._segments: list[Any] = []
        self._eager_ops: list[Callable[[], object]] = []
        self._prelude: list[Callable[[], None]] = []

    @property
    def available(self) -> bool:
        return self._accelerator.new_graph() is not None

    @property
    def capturing(self) -> bool:
        return bool(self._segments)

    @property
    def num_segments(self) -> int:
        """Return the number of segments in all graphs that are still in use."""
        return sum(graph.num_segments for graph in self._graphs)

    def capture(self, work: Callable[[], object]) -> Graph:
        """Record `work` as a graph, without carrying the work out.

        `work` must have run once already, so that nothing compiles now.
        """
        module = self._accelerator.module
        alive = set(self._graphs)
        if not alive:  # a pool goes with its last graph, and cannot be used again
            self._pool, self._stream = module.graph_pool_handle(), self._stream or module.Stream()
        self._accelerator.synchronize()
        collecting = gc.isenabled()
        gc.disable()  # freeing a graph or an event in the middle of a capture would spoil it
        try:
            with module.stream(self._stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*[Gg]raph is empty")
                self._begin_segment()
                try:
                    work()
                except BaseException:
                    with contextlib.suppress(RuntimeError):
                        self._segments[-1].capture_end()
                    raise
                self._segments[-1].capture_end()
            graph = Graph(self._accelerator, self._segments, self._eager_ops, self._prelude)
            self._graphs.add(graph)
            return graph
        finally:
            self._segments, self._eager_ops, self._prelude = [], [], []
            if collecting:
                gc.enable()

    def graph_break(self, eager_op: Callable[[], object]) -> None:
        """Run `eager_op` now or, while capturing, at this point of every replay. It must work in place."""
        if not self._segments:
            eager_op()
            return
        self._segments[-1].capture_end()
        self._eager_ops.append(eager_op)
        self._begin_segment()

    def before_replay(self, call: Callable[[], None]) -> None:
        """Call now or, while capturing, once before every replay."""
        if not self._segments:
            call()
        elif call not in self._prelude:
            self._prelude.append(call)

    def _begin_segment(self) -> None:
        self._segments.append(self._accelerator.new_graph())
        self._accelerator.begin_capture(self._segments[-1], self._pool)
