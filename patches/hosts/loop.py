"""What the plugin does in any host's training loop."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from megatron_memfix.patches.common import events
from megatron_memfix.patches.common.events import Event
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.runtime import account, handshake, out_of_memory, report
from megatron_memfix.runtime.session import session


@dataclass
class Loop:
    trainer: str = ""  # the host whose loop is running, or nothing in a plain program
    metrics: dict[str, float] | None = None  # from the latest report


def current() -> Loop:
    return session.state(Loop)


def take_over(trainer: str) -> None:
    """Remarks now wait for the table that follows the first step."""
    current().trainer, account.own().table_is_near = trainer, not report.is_published()


def step(call: Call[object]) -> Any:
    handshake.verify()
    out_of_memory.note_step()
    events.emit(Event.STEP)
    with out_of_memory.explained():
        return call()


def publish(folder: str | None) -> dict[str, float]:
    """A collective. The last rank prints and writes, as it does for the hosts' own logs. Returns the metrics."""
    events.emit(Event.REPORT)
    summary, skew = report.gather()
    report.publish(summary, folder, on_this_rank=dist.get_rank() == dist.get_world_size() - 1)
    metrics = current().metrics = {"memfix_peak_gib": summary["peak_gib"], "memfix_skew": skew}
    return metrics
