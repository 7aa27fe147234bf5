"""What runs inside each of vLLM's worker processes: loading synced weights and reading them back."""

import os
import threading
from collections.abc import Callable
from typing import Any

import psutil
import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from paceline.protocol.messages import SHARD_CHECKSUMS, JoinSync
from paceline.workers.hf.shape import TORCHTITAN_ARCHITECTURES
from paceline.workers.rollout.vllm_engine.shards import LiveModel, head_of
from paceline.workers.sync.abort import SyncAborted
from paceline.workers.sync.checksums import shard_checksums
from paceline.workers.sync.transfer import NamedTensor, SyncError, WeightReceiver, copy_all

# On a CPU, vLLM repacks linear weights and empties the parameters, which could then be neither loaded nor
# read back. It imports this module before it builds the model.
LinearBase._cpu_skip_gemm_dispatch = True
# GPT-OSS's loader zeroes this in place on all ranks but the first, and they may share one bucket.
_OVERWRITTEN = ".experts.down_proj_bias"


class WeightLoader:
    """vLLM mixes this into its worker class. Arguments and results cross as JSON, which its RPC can carry."""

    device: torch.device
    rank: int
    model_runner: Any
    model_config: Any
    parallel_config: Any
    use_v2_model_runner: bool

    def exit_with_process(self, pid: int) -> None:
        """A worker that outlived its killed actor would keep the GPU's memory."""

        def watch() -> None:
            psutil.Process(pid).wait()
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def join_sync(self, message: str) -> str | None:
        """Returns why it cannot, if so: vLLM's RPC would bury an exception's message."""
        join, model = JoinSync.model_validate_json(message), self.model_runner.get_model()
        self._latent_attention = [module for module in model.modules() if isinstance(module, MLAAttention)]
        # On a GPU, the Triton backend computes with experts as they are loaded.
        self._packed_experts = [
            module
            for module in model.modules()
            if isinstance(module, RoutedExperts) and self.device.type == "cpu"
        ]
        configs = self.model_config.hf_config, self.model_config.hf_text_config
        tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
        if "_live_model" not in vars(self):  # It reads the weights, which may be asleep at a later join.
            self._live_model = LiveModel(model, join.source.tensors, tied)
            if self.device.type == "cpu" and not self.use_v2_model_runner:
                _never_rewind_generators(self.model_runner)
        self._has_loaded = False
        self._has_stacked_experts = any(len(tensor.shape) > 2 for tensor in join.source.tensors)
        if earlier := vars(self).pop("_weight_receiver", None):
            earlier.close()
        try:
            self._weight_receiver = WeightReceiver(
                join.source, self.device, join.first_receiver + self.rank, self._live_model.names
            )
        except (SyncError, SyncAborted) as error:
            return str(error)
        return None

    @torch.no_grad()
    def receive_weights(self) -> str | None:
        """Returns None if the sync was aborted. Raising would leave other ranks' replies in vLLM's queues."""
        for experts in self._packed_experts:
            _unpack(experts)
        load = self._copier() if self._can_copy() else self._load
        try:
            for tensors in self._weight_receiver.receive():
                load(tensors)
        except SyncAborted:
            return None
        self._has_loaded = True
        self.renew_derived_weights()
        checksums = shard_checksums(self._live_model.shards())
        for experts in self._packed_experts:  # This replaces what was just read, so no older copy survives.
            experts.quant_method.moe_kernel.fused_experts.process_weights_after_loading(experts)
        return SHARD_CHECKSUMS.dump_json(checksums).decode()

    def _load(self, tensors: list[NamedTensor]) -> None:
        self.model_runner.get_model().load_weights(
            [(name, tensor.clone() if name.endswith(_OVERWRITTEN) else tensor) for name, tensor in tensors]
        )

    def _can_copy(self) -> bool:
        """vLLM's loader spends longer in Python than a small model's weights take to copy.

        It does nothing but copy for these architectures, and verifying the first sync has shown where to.
        A stack of experts has no one place to be copied to.
        """
        if self._has_stacked_experts:
            return False
        is_plain = self.model_config.hf_config.model_type in TORCHTITAN_ARCHITECTURES
        return self._has_loaded and is_plain and self.parallel_config.tensor_parallel_size == 1

    def _copier(self) -> Callable[[list[NamedTensor]], None]:
        places = {name: place for name, place, _ in self._live_model.shards()}
        return lambda tensors: copy_all(
            [places[name] for name, _ in tensors], [tensor for _, tensor in tensors]
        )

    def renew_derived_weights(self) -> None:
        for attention in self._latent_attention:  # in place, where CUDA graphs expect them
            attention.process_weights_after_loading(self.model_config.dtype)
        if self.device.type == "cpu":  # The head computes with a packed copy there.
            head = head_of(self.model_runner.get_model())
            head.quant_method.process_weights_after_loading(head)


def _never_rewind_generators(runner: Any) -> None:
    """vLLM takes back its draw for a prompt that is only partly read. A CPU's generator would raise."""
    keep_books = runner._bookkeeping_sync

    def without_generators(*arguments: Any, **options: Any) -> Any:
        batch = runner.input_batch
        generators, batch.generators = batch.generators, {}
        try:
            return keep_books(*arguments, **options)
        finally:
            batch.generators = generators

    runner._bookkeeping_sync = without_generators


def _unpack(experts: Any) -> None:
    """Swaps the CPU's padded and packed matrices for blank ones in the layout that vLLM's loader writes."""
    config = experts.moe_config
    count, hidden, inner = config.num_local_experts, config.hidden_dim, config.intermediate_size_per_partition
    experts.w13_weight.data = experts.w13_weight.new_zeros(count, 2 * inner, hidden)
    experts.w2_weight.data = experts.w2_weight.new_zeros(count, hidden, inner)
