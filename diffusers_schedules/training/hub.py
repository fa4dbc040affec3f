"""Publishing a run."""

import html
import json
from pathlib import Path

from huggingface_hub import HfApi, ModelCardData

from diffusers_schedules.training.checkpoints import INDEX_FILE, LORA_FILE
from diffusers_schedules.training.settings import TrainingSettings


def _literal(text: str) -> str:
    """A Python string that cannot end the Markdown code block around it."""
    return json.dumps(text).replace("`", "\\x60")


def _hub_id(name: str | None) -> str | None:
    """A local path means nothing to other people, and may name the user."""
    return None if name is None or Path(name).exists() else name


def model_card(settings: TrainingSettings, repo_id: str, text_to_image: bool) -> str:
    base, dataset = _hub_id(settings.pretrained_model_name_or_path), _hub_id(settings.dataset_name)
    task = "text-to-image" if text_to_image else "unconditional-image-generation"
    tags = ["diffusers-schedules", *(["lora"] if settings.rank else [])]
    header = ModelCardData(
        library_name="diffusers", pipeline_tag=task, tags=tags, base_model=base, datasets=dataset and [dataset]
    )
    load = f"pipe = DiffusionPipeline.from_pretrained({_literal((base or 'BASE_MODEL') if settings.rank else repo_id)})"
    lora = f"pipe.load_lora_weights({_literal(repo_id)})\n" if settings.rank else ""
    condition = '"a prompt", ' if text_to_image else "class_labels=[0], " if settings.class_conditional else ""
    recipe = f"{settings.scheduler} scheduler, {settings.callback} loss weight, {settings.resolution} px"
    return (
        f"---\n{header.to_yaml()}\n---\n\nTrained with diffusers-schedules: <code>{html.escape(recipe)}</code>.\n\n"
        "Install that package, and import it before loading:\n\n```python\nimport diffusers_schedules\n"
        f"from diffusers import DiffusionPipeline\n\n{load}\n{lora}"
        f"image = pipe({condition}num_inference_steps={settings.ddpm_num_inference_steps}).images[0]\n```\n"
        + ("\n![Samples](samples.png)\n" if settings.eval_batch_size else "")
    )


class Publisher:
    """Creates the repository at once, so that a bad token is found before training rather than after."""

    def __init__(self, settings: TrainingSettings, text_to_image: bool) -> None:
        self.settings, self.text_to_image, self.api = settings, text_to_image, HfApi(token=settings.hub_token)
        name = settings.hub_model_id or Path(settings.output_dir).resolve().name
        self.repo_id = self.api.create_repo(name, private=settings.hub_private_repo or None, exist_ok=True).repo_id

    def push(self, step: int) -> None:
        """Upload the pipeline alone: no checkpoints, logs, local paths, or other files that share its folder."""
        folder = Path(self.settings.output_dir)
        (folder / "README.md").write_text(model_card(self.settings, self.repo_id, self.text_to_image), encoding="utf-8")
        index = json.loads((folder / INDEX_FILE).read_text()) if (folder / INDEX_FILE).exists() else {}
        parts = [f"{name}/*" for name in {*index, "scheduler"} if name[0] != "_"]
        self.api.upload_folder(
            repo_id=self.repo_id,
            folder_path=folder,
            commit_message=f"Train for {step} steps",
            allow_patterns=[INDEX_FILE, LORA_FILE, "README.md", "samples.png", *parts],
        )
