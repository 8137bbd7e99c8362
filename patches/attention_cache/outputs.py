"""One kept output of an attention core."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from megatron_memfix.patches.common.kept_graph import KeptGraph
from megatron_memfix.patches.common.spare import Agreement
from megatron_memfix.patches.common.structure import State
from megatron_memfix.runtime import offload


class Output:
    """One call of an attention core. Its checkpoint holds it from the first pass to the recompute."""

    def __init__(self, batch: Agreement, cached: offload.CachedActivation, state: State | None) -> None:
        self.batch, self.cached, self._state, self._graph = batch, cached, state, KeptGraph(cached)
        self._random_states: Any = None
        batch.add(cached, state)

    def run(self, core: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        from megatron.core.tensor_parallel import random

        output = self._graph.run(core, inputs)
        self._random_states = random._get_all_rng_states()
        return output

    def holds(self) -> bool:
        """Return whether it may stand for the recompute. The first call in a micro-batch asks the ring's ranks."""
        self.batch.reach()
        # If an adapter has been switched since, stock's recompute would give another output than its first pass.
        return not self.cached.is_dropped and (self._state is None or self._state.is_current())

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        from megatron.core.tensor_parallel import random

        # cuDNN's attention advances the generator even without dropout, and later dropout must draw what it drew.
        random._set_all_rng_states(*self._random_states)
        return self._graph.replay(inputs)
