"""Publishing a run."""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, HfApi
from tqdm.auto import tqdm

from diffusers_schedules.training.model_card import SIGNATURE, is_unedited
from diffusers_schedules.training.run_folder import RunFolder
from diffusers_schedules.training.settings import TrainingSettings

CARD_FILE = "README.md"
# Seconds before each further try of a run's last upload.
LAST_WAITS = (5, 30)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


class Publisher:
    """Creates the repository at once, so that a bad token is found before training rather than after."""

    def __init__(self, settings: TrainingSettings, folder: RunFolder, card: Callable[[str], str]) -> None:
        self.folder, self.token = folder, settings.hub_token and settings.hub_token.strip()
        self.api = HfApi(token=self.token)
        name = settings.hub_model_id or folder.path.resolve().name
        self.repo_id = self.api.create_repo(name, private=settings.hub_private_repo or None, exist_ok=True).repo_id
        if settings.hub_private_repo and not self.api.repo_info(self.repo_id).private:
            raise ValueError(
                f"{self.repo_id} is already public. Make it private in its settings, pass another `hub_model_id`, "
                "or leave `hub_private_repo` out."
            )
        self.card = card(self.repo_id)
        self.pending: tuple[int, list[str]] | None = None

    def _may_replace_card(self) -> bool:
        if not self.api.file_exists(self.repo_id, CARD_FILE):
            return True
        with TemporaryDirectory() as cache:
            return is_unedited(_text(Path(self.api.hf_hub_download(self.repo_id, CARD_FILE, cache_dir=cache))))

    def _upload(self, step: int, names: list[str]) -> None:
        card = self.folder.path / CARD_FILE
        if not card.exists() or is_unedited(_text(card)):
            self.folder.publish(lambda folder: (folder / CARD_FILE).write_text(self.card, encoding="utf-8"))
        files = [CommitOperationAdd(name, self.folder.path / name) for name in names]
        if self._may_replace_card():
            # A README that did not begin as our card may be the user's private notes.
            files.append(
                CommitOperationAdd(CARD_FILE, (_text(card) if SIGNATURE in _text(card) else self.card).encode())
            )
        self.api.create_commit(self.repo_id, files, commit_message=f"Train for {step} steps")

    def push(self, step: int, names: list[str]) -> None:
        """Upload the named files of the run's folder and a model card, and nothing else that lies there."""
        self.pending = step, names
        self.retry()

    def retry(self) -> None:
        if self.pending:
            try:
                self._upload(*self.pending)
                self.pending = None
            # The network, the Hub and its client fail in many ways, and none is a reason to stop training.
            except Exception as error:
                reason = str(error).replace(self.token, "…") if self.token else error
                tqdm.write(f"The upload to {self.repo_id} failed, and will be tried again: {reason}")

    def finish(self) -> None:
        for seconds in LAST_WAITS:
            if self.pending:
                time.sleep(seconds)
                self.retry()
        if self.pending:
            raise OSError(
                f"The model is saved in {self.folder.path}, but could not be uploaded. "
                "Repeat the command with `--resume_from_checkpoint latest` to upload it."
            )
