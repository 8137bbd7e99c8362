"""The port on which the ranks of `memfix doctor` and `memfix demo` meet."""

import socket

import pytest
import torch.distributed as dist

from megatron_memfix.tools.doctor import runs


def test_a_runs_port_is_kept_for_its_store_while_its_ranks_start(tmp_path, monkeypatch):
    def start_ranks(command, env, folder, timeout_seconds):
        port = int(env["MASTER_PORT"])
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        dist.TCPStore(env["MASTER_ADDR"], port, is_master=True, wait_for_workers=False).set("met", "yes")
        return folder

    monkeypatch.setattr(runs, "supervise", start_ranks)
    assert runs.execute(runs.Run({}), tmp_path) == tmp_path
