"""What each patch did on this rank, and how the ranks' accounts merge into the table and memfix.json."""

import contextlib
import json
import logging
import os
import re
import textwrap
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_memfix.rules import settings
from megatron_memfix.rules.sizing import GIB

logger = logging.getLogger("megatron_memfix")

FILE_NAME = "memfix.json"
NEVER_REACHED = {
    "cross_entropy": "no language-model loss was computed",
    "vision": "no batch held an image or a video",
    "checkpoint_offload": "no layer is fully recomputed",
    "allocator": "no layer ran",
}
NO_MOE_LAYER = "no MoE layer ran"


@dataclass
class Account:
    calls: Counter[str] = field(default_factory=Counter)  # a patch that is ready and was not needed has 0
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # Rows that this rank's experts took in each MoE call since the last merge, and the lowest rank that shares them.
    expert_rows: deque[int] = field(default_factory=lambda: deque(maxlen=4096))
    expert_group: int = 0
    peak_bytes: int = 0
    host_bytes: int = 0


account = Account()
max_skew = 1.0
_table_shown = False


def count(patch: str, calls: int = 1) -> None:
    account.calls[patch] += calls


def remark(patch: str, text: str) -> None:
    """Record why a patch stood aside or fell short. Once the table is out, a new remark is logged by itself."""
    if text not in account.remarks[patch]:
        account.remarks[patch].append(text)
        if _table_shown:
            logger.warning("megatron-memfix: %s: %s", patch, text)


def count_expert_rows(rows: int, group: dist.ProcessGroup) -> None:
    account.expert_rows.append(rows)
    account.expert_group = dist.get_global_rank(group, 0)


def snapshot() -> dict[str, Any]:
    """This rank's part of memfix.json."""
    return _summary([_own_account()])


def gather() -> tuple[dict[str, Any], float]:
    """memfix.json for the whole job, and the skew since the last call. Every rank must call it."""
    global max_skew
    accounts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(accounts, _own_account())
    account.expert_rows.clear()
    skew = _skew(accounts)
    max_skew = max(max_skew, skew)
    return _summary(accounts), skew


def publish(summary: dict[str, Any], folder: str) -> None:
    """On the last rank, where swift logs too: show the table the first time, and keep the file current."""
    global _table_shown
    if dist.get_rank() == dist.get_world_size() - 1:
        if not _table_shown:
            print(table(summary), flush=True)
        _write(summary, Path(folder) / FILE_NAME)
    _table_shown = True


def table(summary: dict[str, Any]) -> str:
    lines = [f"{'megatron-memfix':<22}{'state':<9}{'calls':>7}"]
    for name, patch in summary["patches"].items():
        start = f"  {name:<20}{patch['state']:<9}{patch['calls']:>7}  "
        lines.append(
            textwrap.fill(patch["reason"], 120, initial_indent=start, subsequent_indent=" " * len(start)) or start
        )
    lines.append(
        "  peak {peak_gib:.2f} GiB a GPU, {host_gib:.2f} GiB pinned a node, skew {max_skew:.2f}".format(**summary)
    )
    return "\n".join(line.rstrip() for line in lines)


def ranks_per_node() -> int:
    """From torchrun, or else from srun, which writes uneven nodes as `8(x2),4`."""
    text = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    return max([1, *map(int, re.findall(r"(?:^|,)(\d+)", text))])


def _own_account() -> Account:
    account.peak_bytes = max(account.peak_bytes, torch.cuda.max_memory_allocated())
    return Account(**{**vars(account), "remarks": dict(account.remarks)})


def _summary(accounts: list[Account]) -> dict[str, Any]:
    size = ranks_per_node()
    nodes = [accounts[first : first + size] for first in range(0, len(accounts), size)]
    return {
        "patches": {name: _patch_summary(name, accounts) for name in settings.PATCH_NAMES},
        "peak_gib": max(rank.peak_bytes for rank in accounts) / GIB,
        "host_gib": max(sum(rank.host_bytes for rank in node) for node in nodes) / GIB,
        "max_skew": max_skew,
    }


def _patch_summary(name: str, accounts: list[Account]) -> dict[str, Any]:
    calls = max((rank.calls[name] for rank in accounts if name in rank.calls), default=None)
    reason = "; ".join(dict.fromkeys(text for rank in accounts for text in rank.remarks.get(name, ())))
    if name in settings.current.skip:
        return {"state": "skipped", "reason": f"named in {settings.SKIP}", "calls": 0}
    if calls is None:
        return {"state": "skipped", "reason": reason or NEVER_REACHED.get(name, NO_MOE_LAYER), "calls": 0}
    return {"state": "active", "reason": reason or ("" if calls else "not needed: the job fits"), "calls": calls}


def _skew(accounts: list[Account]) -> float:
    groups = defaultdict(list)
    for rank in accounts:
        if rank.expert_rows:
            groups[rank.expert_group].append(rank.expert_rows)
    calls = (rows for group in groups.values() for rows in zip(*group, strict=False))
    return max((max(rows) * len(rows) / sum(rows) for rows in calls if any(rows)), default=1.0)


_unwritable: set[Path] = set()


def _write(summary: dict[str, Any], path: Path) -> None:
    draft = path.with_suffix(".tmp")
    try:
        draft.write_text(json.dumps(summary, indent=2) + "\n")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if path not in _unwritable:
            logger.warning("megatron-memfix: cannot write %s (%s). Training goes on without it.", path, error)
        _unwritable.add(path)
