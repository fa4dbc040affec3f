"""Every setting of a training run. The command line, config files and the docs are all made from this class."""

import os
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from diffusers_schedules.checks import check_choice, check_count, check_number

LR_SCHEDULERS = (
    "trapezoid",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
)
PATHS = (
    *("dataset_name", "train_data_dir", "cache_dir", "model_config_name_or_path", "pretrained_model_name_or_path"),
    *(
        "validation_data_dir",
        "pretrained_vae_model_name_or_path",
        "output_dir",
        "resume_from_checkpoint",
        "logging_dir",
    ),
)


def flag(default: Any, help: str, *, free: bool = False, **limits: Any) -> Any:
    """A `free` setting may change when a run resumes. Limits are `choices`, `least`, or `above` and `below`."""
    return field(default=default, metadata={"help": help, "free": free, **limits})


@dataclass(frozen=True)
class TrainingSettings:
    """Settings of `train`, named as the flags of `diffusers-schedules train`. None means "choose for me"."""

    dataset_name: str | None = flag(None, "A hub id, a local data set or a Parquet file.", free=True)
    dataset_config_name: str | None = flag(None, "The data set's config.")
    split: str | None = flag(None, "The data's split. Default: train; `evaluate` prefers held-out images.")
    streaming: bool = flag(False, "Stream the data set; needs --max_train_steps.")
    train_data_dir: str | None = flag(
        None, "A folder of images or .npy files. With no data: the Fashion-MNIST sample.", free=True
    )
    validation_data_dir: str | None = flag(None, "A folder to measure the validation loss on.", free=True)
    image_column: str | None = flag(None, "The column of images or arrays, if there are several.")
    label_column: str | None = flag(None, "The column of classes, if it is not `label`.")
    caption_column: str | None = flag(None, "The column of captions, if it is not `text`.")
    instance_prompt: str | None = flag(None, "The caption of each image that has none of its own.")
    cache_dir: str | None = flag(None, "Where downloads go.", free=True)
    check_images: bool = flag(True, "Read every image before training, not only the first 1,000.", free=True)
    resolution: int | None = flag(
        None, "The side of the crops. Default: the model's size, else the data's, up to what suits the device.", least=4
    )
    bit_depth: int | None = flag(
        None, "The bits in use in 16-bit files. Default: the fewest that hold the data.", above=0, below=17
    )
    aspect_ratio_buckets: bool = flag(False, "Keep each image's shape, at about the area of --resolution.")
    center_crop: bool = flag(False, "Crop the centre, not at random.")
    random_flip: bool = flag(False, "Mirror half of the images.")
    preserve_input_precision: bool = flag(True, "Accepted for diffusers' sake; 16-bit grey is always kept.", free=True)
    dataloader_num_workers: int | None = flag(None, "Loader processes. Default: 0, or 6 on a GPU.", free=True, least=0)

    model_config_name_or_path: str | None = flag(
        None, "The config of a new UNet2DModel or DiTTransformer2DModel.", free=True
    )
    model_size: str | None = flag(
        None, "With no config. Default: base for your data on a GPU, else small.", choices=("small", "base")
    )
    pretrained_model_name_or_path: str | None = flag(
        None, "A pipeline to fine-tune: SD, SDXL, SD3, Flux, a UNet2DModel's, or one that `train` wrote."
    )
    pretrained_vae_model_name_or_path: str | None = flag(
        None, "Train on the latents of this autoencoder, or of this pipeline's."
    )
    cache_latents: bool | None = flag(
        None, "Encode each centre crop once. Default: on, except for fine-tuning and streams."
    )
    cache_text_embeddings: bool | None = flag(
        None, "Encode each caption once. Default: on, up to 16 GiB and except for streams.", free=True
    )
    rank: int | None = flag(None, "Fine-tune a LoRA of this rank, for a text-to-image pipeline.", least=1)
    lora_layers: str | None = flag(None, "The LoRA's layers, separated by commas. Default: as in diffusers' scripts.")
    guidance_scale: float | None = flag(
        None, "What a guidance-distilled Flux is told in training. Default: 3.5.", above=0
    )
    class_conditional: bool = flag(False, "Condition on class labels.")
    condition_dropout: float | None = flag(
        None,
        "The share of labels or captions dropped. Default: 0.1; 0 with --instance_prompt or a distilled Flux.",
        above=-1e-9,
        below=1,
    )
    gradient_checkpointing: bool = flag(False, "Trade time for memory.", free=True)
    enable_xformers_memory_efficient_attention: bool = flag(False, "Use xformers' attention.", free=True)

    scheduler: str | None = flag(
        None, "A plugin, as in name:key=value. Default: shifted-cosine, or the pretrained model's."
    )
    schedule: str | None = flag(None, "A schedule plugin, for the log-snr or learned scheduler.")
    prediction_type: str | None = flag(None, "epsilon, sample, v_prediction, flow_prediction or edm.")
    ddpm_num_steps: int | None = flag(None, "The number of training timesteps. Default: 1000.", least=2)
    ddpm_beta_schedule: str | None = flag(None, "Use DDPMScheduler's betas of this name, in discrete time.")
    rescale_betas_zero_snr: bool = flag(False, "End the schedule in pure noise; not with epsilon prediction.")
    discrete_time: bool | None = flag(None, "Train on whole timesteps. Default: only with diffusers' betas.")
    base_resolution: float | None = flag(None, "Shift by the images' size: the side that needs none.", above=0)
    log_snr_shift: float | None = flag(
        None, "The shift itself; negative adds noise. Default: from the data's spectrum.", above=-20, below=20
    )
    baseline: bool | None = flag(
        None, "Let the network correct an exact denoiser of the data's colours and spectrum. Default: see the docs."
    )
    learn_ends: bool | None = flag(None, "Learn a learned schedule's ends too. Default: with variational-bound.")
    sigma_min: float | None = flag(None, "For ve-geometric. Default: 0.01.", above=0)
    sigma_max: float | None = flag(None, "For ve-geometric. Default: measured on the data.", above=0)
    sigma_data: float | None = flag(
        None, "For ve-geometric, where the default is measured, and for the edm callback.", above=0
    )
    callback: str | None = flag(
        None, "Loss callback plugins, separated by commas, or none. Default: sigmoid, or min-snr; see the docs."
    )
    snr_gamma: float | None = flag(None, "The callback's gamma.", above=0)
    shift_weights: bool = flag(True, "Move the callbacks' weights with the schedule's shift.")
    stable_targets: bool | None = flag(
        None, "At high noise, aim at the mean of the recent examples that fit. Default: with the default callback."
    )
    noise_sampler: str | None = flag(
        None, "low-discrepancy (default), independent, log-normal (ve-geometric's), logit-normal, adaptive or a plugin."
    )

    train_batch_size: int | None = flag(
        None, "Per device. Default: 16; 64 for the sample, 1 for SDXL, SD3 and Flux.", free=True, least=1
    )
    gradient_accumulation_steps: int = flag(1, "Batches for each update.", free=True, least=1)
    num_epochs: int | None = flag(None, "Default: 100, or 300 steps for the sample.", free=True, least=1)
    max_train_steps: int | None = flag(None, "Updates; overrides --num_epochs.", free=True, least=1)
    optimizer: str | None = flag(
        None, "Default: tensor-muon, or adamw for fine-tuning.", choices=("tensor-muon", "muon", "adamw")
    )
    learning_rate: float | None = flag(None, "Default: by optimiser and run length; see the docs.", above=0)
    lr_scheduler: str | None = flag(
        None, "How the rate decays. Default: trapezoid, or linear with adamw.", choices=LR_SCHEDULERS
    )
    lr_warmup_steps: int | None = flag(None, "Default: a twentieth of the run, up to 500.", least=0)
    adam_beta1: float = flag(0.9, "Adam's first decay.", above=-1e-9, below=1)
    adam_beta2: float = flag(0.95, "Adam's second decay.", above=0, below=1)
    adam_weight_decay: float = flag(0.01, "Decoupled weight decay, for both optimisers.", above=-1e-9)
    adam_epsilon: float = flag(1e-8, "Adam's epsilon.", above=0)
    use_ema: bool = flag(True, "Save and sample a moving average of the weights.")
    ema_inv_gamma: float = flag(1.0, "The EMA's decay is 1 - (1 + step/inv_gamma)^-power.", above=0)
    ema_power: float = flag(0.75, "See --ema_inv_gamma.", above=0)
    ema_max_decay: float = flag(0.9999, "The EMA's largest decay.", above=0, below=1)
    post_hoc_ema: bool = flag(False, "Keep two more averages at each checkpoint, to choose the EMA's length later.")
    mixed_precision: str | None = flag(
        None,
        "Default: accelerate's setting, else bf16 on a GPU that has it.",
        free=True,
        choices=("no", "fp16", "bf16"),
    )
    compile: bool = flag(False, "torch.compile the model, for long runs on a GPU.", free=True)
    seed: int = flag(0, "Decides the initial weights, data order and noise.", least=0)

    output_dir: str = flag("runs/model", "Ends up as a pipeline folder.", free=True)
    overwrite_output_dir: bool = flag(False, "Replace an earlier run in --output_dir.", free=True)
    checkpointing_steps: int = flag(500, "Steps between checkpoints and validations.", free=True, least=1)
    checkpoints_total_limit: int | None = flag(
        None, "Checkpoints to keep: the newest, and the best. Default: 5.", free=True, least=1
    )
    resume_from_checkpoint: str | None = flag(None, "A checkpoint folder, or latest.", free=True)
    save_images_epochs: int | None = flag(None, "Epochs between pictures. Default: at checkpoints.", free=True, least=1)
    save_model_epochs: int | None = flag(
        None, "Epochs between pipeline saves. Default: at the end.", free=True, least=1
    )
    eval_batch_size: int | None = flag(None, "Images in a picture. Default: 16, or 4 from text.", free=True, least=0)
    validation_prompt: str | None = flag(None, "The prompt of the pictures. Default: captions of the data.", free=True)
    ddpm_num_inference_steps: int = flag(20, "Sampling steps for a picture.", free=True, least=1)
    logger: str | None = flag(None, "An accelerate tracker, such as tensorboard or wandb.", free=True)
    logging_dir: str = flag("logs", "The tracker's folder, inside --output_dir.", free=True)
    push_to_hub: bool = flag(False, "Upload each saved pipeline, with a model card.", free=True)
    hub_model_id: str | None = flag(None, "The repository. Default: the name of --output_dir.", free=True)
    hub_private_repo: bool = flag(False, "Create the repository as private; refuse a public one.", free=True)
    hub_token: str | None = field(default=None, repr=False, metadata={"help": "Never stored.", "free": True})
    local_rank: int = flag(-1, "Accepted from launchers; accelerate reads the environment.", free=True)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, limits = getattr(self, setting.name), setting.metadata
            if value is None:
                continue
            if setting.name in PATHS:
                # No shell expands the ~ of a config file, or of --flag=~/folder.
                object.__setattr__(self, setting.name, os.path.expanduser(value))
            elif "choices" in limits:
                check_choice(f"`{setting.name}`", value, limits["choices"])
            elif "least" in limits:
                check_count(setting.name, value, limits["least"])
            elif "above" in limits:
                check_number(setting.name, value, limits["above"], limits.get("below", float("inf")))
        if self.streaming and not (self.dataset_name and self.max_train_steps):
            raise ValueError("`streaming` needs `dataset_name`, and `max_train_steps` because a stream has no length.")
        if self.lora_layers and not self.rank:
            raise ValueError("`lora_layers` has no effect without `rank`; pass that too.")
        if self.streaming and (self.cache_latents or self.cache_text_embeddings):
            raise ValueError("A stream cannot be cached; leave `cache_latents` and `cache_text_embeddings` out.")

    def stored(self) -> dict[str, Any]:
        """What a run saves: never the token, nor anything that would make a rerun overwrite or publish unasked."""
        private = ("hub_token", "overwrite_output_dir", "resume_from_checkpoint", "push_to_hub", "local_rank")
        return {name: value for name, value in asdict(self).items() if name not in private}
