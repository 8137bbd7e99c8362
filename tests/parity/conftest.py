import shutil

import pytest


@pytest.fixture(autouse=True)
def _tidy(tmp_path):
    yield
    for gradients in tmp_path.glob("*/gradients-*.pt"):
        gradients.unlink()
    for checkpoint in tmp_path.glob("*/checkpoint-*"):
        shutil.rmtree(checkpoint)
