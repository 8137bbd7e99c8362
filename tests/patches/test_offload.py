"""The offload engine alone: on a GPU with forced stream races, and on the stand-in with its copies held back."""

import contextlib
import gc

import pytest
import torch

from megatron_memfix import offload, settings
from megatron_memfix.sizing import PAGE_BYTES


def _round_trips(device, rows, stall):
    """Views of one storage, over several pages, through layers that reuse each other's memory."""
    settings.current = settings.Settings(gpu_gib=0)
    start = torch.randn(rows, 1031, device=device, requires_grad=True)
    gradients = []
    for offloaded in (False, True, True):
        x = start
        for _ in range(5):
            stall()
            offload.make_room(start.nbytes)
            doubled = 2 * x
            left, right = doubled[:, :500].T.sin(), doubled[:, 500:].cos()
            if offloaded:
                offload.offer("moe_offload", [left.grad_fn._raw_saved_self, right.grad_fn._raw_saved_self])
            x = torch.cat([left.T, right], 1)
            x.register_hook(lambda _: stall())
        del doubled
        gradients.append(torch.autograd.grad(x.sum(), start)[0])
    settings.current = settings.Settings()
    assert torch.equal(gradients[0], gradients[1]) and torch.equal(gradients[0], gradients[2])
    del x, left, right
    gc.collect()
    assert offload.pool.pinned_bytes == len(offload.pool.free) * PAGE_BYTES
    return offload.pool.pinned_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("slow_stream", ["main", "side"])
def test_bit_exact_when_one_stream_lags(slow_stream):
    def stall():
        with torch.cuda.stream(offload._side_stream()) if slow_stream == "side" else contextlib.nullcontext():
            torch.cuda._sleep(50_000_000)

    assert _round_trips("cuda", 20_000, stall) > 0


def _delayed(sabotage):
    from megatron_memfix.standin import streams

    if sabotage == "reading":
        offload.Buffer._wait = lambda buffer: setattr(buffer, "copy_done", None)
    if sabotage == "starting":
        streams.Stream.wait_stream = lambda *_: None
    with streams.DelayedCopies():
        return _round_trips("cpu", 2100, lambda: None)


@pytest.mark.slow
def test_bit_exact_with_delayed_copies_and_pages_are_reused():
    from tests.parity import warm

    assert warm.call(_delayed, None) == [4 * 2 * PAGE_BYTES]


@pytest.mark.slow
@pytest.mark.parametrize("sabotage", ["reading", "starting"])
def test_the_stand_in_catches_a_missing_wait(sabotage):
    from tests.parity import warm

    with pytest.raises(RuntimeError, match="side stream"):
        warm.call(_delayed, sabotage)
