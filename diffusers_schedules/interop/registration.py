"""Makes diffusers' loader know this package."""

import diffusers
from diffusers.pipelines import pipeline_loading_utils

from diffusers_schedules.interop import stock_training  # noqa: F401
from diffusers_schedules.interop.model_pipeline import LogSNRModelPipeline
from diffusers_schedules.interop.pipeline import LogSNRPipeline


def register() -> None:
    # With this, model_index.json names a scheduler as ["diffusers_schedules", class], and Hub ids load.
    pipeline_loading_utils.LOADABLE_CLASSES["diffusers_schedules"] = {
        "SchedulerMixin": ["save_pretrained", "from_pretrained"]
    }
    # `DiffusionPipeline.from_pretrained` looks pipeline classes up on the diffusers module alone.
    diffusers.LogSNRPipeline = LogSNRPipeline
    diffusers.LogSNRModelPipeline = LogSNRModelPipeline
