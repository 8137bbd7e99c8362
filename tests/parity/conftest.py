import shutil
from functools import cache

import pytest

from megatron_memfix.parity import tiny_data, tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The flags for a family's tiny model and a kind of data."""
    root = tmp_path_factory.mktemp("tiny")
    model = cache(lambda family: tiny_models.write_model(family, root / family))
    data = cache(lambda kind: tiny_data.write_data(kind, root / kind))
    return lambda family, kind: model(family) | {"dataset": data(kind)}


@pytest.fixture(autouse=True)
def _offline_and_tidy(monkeypatch, tmp_path):
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    yield
    for gradients in tmp_path.glob("*/gradients-*.pt"):
        gradients.unlink()
    for checkpoint in tmp_path.glob("*/checkpoint-*"):
        shutil.rmtree(checkpoint)
