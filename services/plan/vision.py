"""What a job's model and other roles must be, for its `vision` settings and its rows' images."""

from collections.abc import Iterable, Mapping

from paceline.protocol.config.data import VisionSpec
from paceline.protocol.config.job import EngineRole, JobSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import LoraSetup
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.services.plan.models import TITLES, RoleModel
from paceline.services.plan.pretrained import Pretrained
from paceline.workers.hf.config import read_config
from paceline.workers.hf.vision.architectures import OTHER_POSITIONS, VlmArchitecture, vlm_architecture_of

_PATCH_SETTINGS = ("patch_size", "temporal_patch_size", "spatial_merge_size", "image_size")


def open_processor(job: JobSpec, model: Pretrained) -> MultimodalProcessor | None:
    if architecture := _architecture(model):
        return MultimodalProcessor(model.folder, architecture, job.vision, feeds_vllm=job.rollout.needs_vllm)
    if job.vision != VisionSpec():
        raise BadInput(f"'vision' is set, but a '{model.shape.architecture}' model reads only text")
    return None


def check_roles_are_vlms(job: JobSpec, model: Pretrained, others: Mapping[EngineRole, RoleModel]) -> None:
    """With images or video in the rows, all roles get the same pixels and placeholders."""
    if job.rollout.has_episodes:
        raise BadInput("rows with images or video cannot have tools or an environment")
    if job.model_reward or job.algorithm.trains_scalar_head:
        raise BadInput("a reward model reads only text, and these rows show images or video")
    for role, other in others.items():
        if _input_format(other.pretrained) != _input_format(model):
            raise BadInput(
                f"the {TITLES[role]} must see images as 'model' does: take a VLM of the same architecture, "
                "with the same patches"
            )


def check_encoder_is_frozen(job: JobSpec, lora: LoraSetup, vision_encoder: Iterable[str]) -> None:
    """LoRA trains all that its adapter holds."""
    held = (f"{module}." for module in lora.train_in_full)
    own = [f"{module}." for module in vision_encoder]
    trained = next(
        (each for each in held for part in own if each.startswith(part) or part.startswith(each)), None
    )
    if trained and job.vision.train_tower is False:
        raise BadInput(
            f"vision.train_tower is false, but lora.adapter or lora.train_in_full trains {trained[:-1]}; "
            "leave it unset, or start from the merged model with a new adapter"
        )


def with_engine_for_media(job: JobSpec, multimodal: MultimodalProcessor) -> tuple[JobSpec, list[str]]:
    """Returns the job and a warning if vLLM cannot serve its videos. All rows must have been encoded."""
    has_wrong_positions = multimodal.architecture.vllm_misplaces_video and any(
        each.kind == "video" for each in multimodal.met
    )
    if not (has_wrong_positions and job.algorithm.is_online and job.rollout.engine == "auto"):
        return job, []
    rollout = job.rollout.model_copy(update={"engine": "transformers"})
    return job.model_copy(update={"rollout": rollout}), [f"sampling with transformers, as {OTHER_POSITIONS}"]


def _architecture(model: Pretrained) -> VlmArchitecture | None:
    return (
        vlm_architecture_of(read_config(model.source, model.folder)) if model.shape.vision_encoder else None
    )


def _input_format(model: Pretrained) -> tuple | None:
    if (architecture := _architecture(model)) is None:
        return None
    sizes = (getattr(architecture.config.vision_config, key, None) for key in _PATCH_SETTINGS)
    return type(architecture), architecture.placeholders, architecture.pieces_per_token, *sizes
