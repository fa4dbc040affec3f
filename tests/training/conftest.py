import datasets
import pytest
from runs import colour_folder

import diffusers_schedules as ds


@pytest.fixture(autouse=True)
def brisk_streams(monkeypatch):
    """`datasets` sleeps for 5 seconds after each pass over a shuffled Parquet stream."""
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)


@pytest.fixture
def train(tmp_path):
    data = colour_folder(tmp_path / "data")

    def run(name="run", **settings):
        usual = {"train_data_dir": str(data), "train_batch_size": 4, "max_train_steps": 6, "eval_batch_size": 0}
        return ds.train(
            **usual | {"mixed_precision": "no", "model_size": "small"} | settings, output_dir=str(tmp_path / name)
        )

    return run
