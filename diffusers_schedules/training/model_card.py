"""What other people get to see of a run."""

import hashlib
import html
import json
import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Literal

from huggingface_hub import ModelCardData

from diffusers_schedules.training.run_folder import NETWORK_FILE
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.specs import parse_spec

Kind = Literal["pictures", "text", "arrays", "own"]
SIGNATURE = "\n<!-- diffusers-schedules replaces this card until it is edited: "


def _literal(text: str) -> str:
    """A Python string that cannot end the Markdown code block around it."""
    return json.dumps(text).replace("`", "\\x60")


def hub_id(name: str | None) -> str | None:
    """A local path means nothing to other people, and may name the user."""
    if name is None or Path(name).exists() or name.lower().endswith(".parquet"):
        return None
    return name if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) else None


def _is_local(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    if key.endswith("name_or_path"):
        return bool(value) and hub_id(value) is None
    return key.endswith(("_file", "_dir")) and any(
        len(kind(value).parts) > 1 for kind in (PurePosixPath, PureWindowsPath)
    )


def drop_local_paths(folder: Path) -> None:
    """diffusers and transformers note in each config where they loaded it from."""
    for path in (*folder.rglob("*config.json"), *folder.glob("*index.json")):
        text = path.read_text(encoding="utf-8")
        clean = json.loads(text, object_hook=lambda part: {k: v for k, v in part.items() if not _is_local(k, v)})
        if clean != json.loads(text):
            path.write_text(json.dumps(clean, indent=2) + "\n", encoding="utf-8")


def _signed(text: str) -> str:
    return f"{text}{SIGNATURE}{hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def is_unedited(card: str) -> bool:
    return card == _signed(card.rpartition(SIGNATURE)[0])


def _usage(settings: TrainingSettings, repo_id: str, kind: Kind, own_scheduler: bool) -> list[str]:
    repo, steps = _literal(repo_id), settings.ddpm_num_inference_steps
    scheduler = [
        f"scheduler_class = diffusers_schedules.scheduler_class({_literal(parse_spec(str(settings.scheduler))[0])})",
        f'scheduler = scheduler_class.from_pretrained({repo}, subfolder="scheduler")',
    ]
    if kind == "own":
        return [
            "from huggingface_hub import hf_hub_download\nfrom safetensors.torch import load_file\n",
            f"network.load_state_dict(load_file(hf_hub_download({repo}, {_literal(NETWORK_FILE)})))",
            *scheduler,
            f"samples = diffusers_schedules.sample(network.eval(), scheduler, noise, {steps}).value",
        ]
    base = _literal(hub_id(settings.pretrained_model_name_or_path) or "BASE_MODEL")
    condition = '"a prompt", ' if kind == "text" else "class_labels=[0], " if settings.class_conditional else ""
    made = "array" if kind == "arrays" else "image"
    return [
        "from diffusers import DiffusionPipeline\n",
        f"pipe = DiffusionPipeline.from_pretrained({base if settings.rank else repo})",
        *([f"pipe.load_lora_weights({repo})"] if settings.rank else []),
        *([scheduler[0], f"pipe.{scheduler[1]}"] if own_scheduler else []),
        f"{made} = pipe({condition}num_inference_steps={steps}).{made}s[0]",
    ]


def model_card(settings: TrainingSettings, repo_id: str, kind: Kind, own_scheduler: bool) -> str:
    """`own_scheduler` is for a LoRA that needs its saved scheduler in place of its base's."""
    base, dataset = hub_id(settings.pretrained_model_name_or_path), hub_id(settings.dataset_name)
    task = {"text": "text-to-image", "pictures": "unconditional-image-generation"}.get(kind)
    tags = ["diffusers-schedules", *(["lora"] if settings.rank else [])]
    header = ModelCardData(
        library_name="diffusers", pipeline_tag=task, tags=tags, base_model=base, datasets=dataset and [dataset]
    )
    recipe = f"{settings.scheduler} scheduler, {settings.callback} loss weight"
    recipe += f", {settings.resolution} px" if settings.resolution else ""
    return _signed(
        f"---\n{header.to_yaml()}\n---\n\nTrained with diffusers-schedules: <code>{html.escape(recipe)}</code>.\n\n"
        "Install that package, and import it before loading:\n\n```python\nimport diffusers_schedules\n"
        + "\n".join(_usage(settings, repo_id, kind, own_scheduler))
        + "\n```\n"
        + ("\n![Samples](samples.png)\n" if settings.eval_batch_size and kind != "own" else "")
    )
