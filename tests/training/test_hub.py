import json
import re

from runs import python
from stand_in_hub import stand_in_hub
from test_data import table

CHECK = """
print(type(pipe.scheduler).__name__, image.size, pipe.scheduler.config.learned)
tuned = diffusers_schedules.tune(pipe, 2, budget=100, batch_size=2, progress=False)
tuned.push_to_hub("me/sampler", token="hf_secret")
assert diffusers_schedules.TunedScheduler.from_pretrained("me/sampler").config.tuned == tuned.config.tuned
"""


def test_train_from_a_hub_data_set_push_and_load_by_id_in_a_fresh_process(tmp_path):
    table().to_parquet(tmp_path / "data.parquet")
    card = "---\nconfigs:\n- config_name: grey\n  data_files:\n  - split: test\n    path: data.parquet\n---\n"
    with stand_in_hub(tmp_path / "home") as (hub, variables):
        hub.repos["me/shades"] = {"data.parquet": (tmp_path / "data.parquet").read_bytes(), "README.md": card.encode()}
        flags = (
            "--dataset_name me/shades --dataset_config_name grey --split test --scheduler learned --max_train_steps 4"
        )
        command = ["-m", "diffusers_schedules", "train", *flags.split(), "--eval_batch_size", 1, "--output_dir"]
        run = python(*command, tmp_path / "shady", "--push_to_hub", "--hub_token", "hf_secret", **variables)
        assert "10 images" in run.stdout
        assert "a stream of" in python(*command, tmp_path / "streamed", "--streaming", **variables).stdout

        files = hub.repos["me/shady"]
        assert "Bearer hf_secret" in hub.tokens and "hf_secret" not in run.stdout + run.stderr
        assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert not any(name.startswith(("checkpoint", "training")) for name in files)
        (code,) = re.findall(r"```python\n(.*?)```", files["README.md"].decode(), re.S)
        learned = json.loads(files["scheduler/scheduler_config.json"])["learned"]
        assert f"LearnedScheduler (8, 8) {learned}" in python("-c", code + CHECK, **variables).stdout
        assert any(learned["log_gains"])
