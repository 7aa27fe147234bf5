"""The `rollout.vllm` section of a job: vLLM's own arguments that change its speed, and never its samples."""

from typing import Annotated

from pydantic import Field

from paceline.protocol.config.spec import Spec

Backend = Annotated[str, Field(pattern=r"^[A-Z0-9_]{1,64}$")]
_OUR_KEYS = {
    "model": "model",
    "revision": "model_revision",
    "hf_overrides": "model_overrides",
    "dtype": "precision",
    "seed": "seed",
    "tensor_parallel_size": "rollout.tensor",
    "data_parallel_size": "rollout.replicas",
    "gpu_memory_utilization": "rollout.cache_gib",
    "kv_cache_memory_bytes": "rollout.cache_gib",
    "max_model_len": "rollout.max_new_tokens",
    "enable_sleep_mode": "placement",
    "enable_lora": "lora",
    "mm_processor_kwargs": "vision",
}
_CHANGE_THE_SAMPLES = (
    *("quantization", "quantization_config", "kv_cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype"),
    *("generation_config", "override_generation_config", "logits_processors", "logprobs_mode"),
    *("speculative_config", "structured_outputs_config", "disable_sliding_window", "video_pruning_rate"),
)


class VllmSpec(Spec):
    max_num_batched_tokens: int | None = Field(None, ge=16, le=2**20)
    """Tokens in one step of the scheduler. Unset, 8,192. It is raised to hold any one image or video."""
    max_num_seqs: int | None = Field(None, ge=1)
    """Samples that a replica generates at once, if fewer than its memory allows."""
    enable_prefix_caching: bool | None = None
    """Unset, it is on, so that a group's prompt is computed once."""
    enable_chunked_prefill: bool | None = None
    """Without it, `max_num_batched_tokens` must hold a whole sample."""
    long_prefill_token_threshold: int | None = Field(None, ge=1)
    """The most tokens of one prompt in one step of the scheduler."""
    disable_custom_all_reduce: bool | None = None
    """Use NCCL between tensor-parallel ranks, and not vLLM's own kernel."""
    mm_processor_cache_gb: float | None = Field(None, ge=0)
    """Host memory for processed images."""
    mm_encoder_attn_backend: Backend | None = None
    """The vision encoder's attention, such as `TORCH_SDPA`."""
    enforce_eager: bool | None = None
    """Use no CUDA graphs. This key and those below turn burst decoding off."""
    attention_backend: Backend | None = None
    """The attention kernels, such as `TRITON_ATTN`."""
    block_size: int | None = Field(None, ge=1, le=128)
    """Tokens in one block of the KV cache."""
    async_scheduling: bool | None = None
    """Whether the next step is scheduled while this one runs."""
    max_cudagraph_capture_size: int | None = Field(None, ge=1, le=512)
    """The largest batch that gets a CUDA graph."""

    @property
    def against_bursts(self) -> str | None:
        """Bursts bring their own graphs and attention, which are built for vLLM's defaults."""
        if self.enforce_eager:
            return "enforce_eager"
        keys = ("attention_backend", "block_size", "async_scheduling", "max_cudagraph_capture_size")
        return next((key for key in keys if getattr(self, key) is not None), None)

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in _OUR_KEYS:
            return f"Paceline sets '{key}' itself; see '{_OUR_KEYS[key]}'"
        if key in _CHANGE_THE_SAMPLES:
            return (
                f"'{key}' is not allowed: samples or their log-probs would come from another distribution "
                "than the one that the trainer scores, which biases the gradient"
            )
        return f"'{key}' is not passed on to vLLM; these are: {', '.join(cls.model_fields)}"
