"""What runs inside each of vLLM's worker processes: loading synced weights and reading them back."""

import os
import threading
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from protocol.messages import SHARD_CHECKSUMS, JoinSync
from workers.model_shape import HEAD
from workers.sync.checksums import Shard, shard_checksums
from workers.sync.transfer import WeightReceiver

# On a CPU, vLLM repacks linear weights and empties the parameters, which could then be neither loaded nor
# read back. It imports this module before it builds the model.
LinearBase._cpu_skip_gemm_dispatch = True


class WeightLoader:
    """Mixed into vLLM's worker class. Arguments and results cross as JSON, which vLLM's RPC can carry."""

    device: torch.device
    rank: int
    model_runner: Any
    model_config: Any

    def exit_with_process(self, pid: int) -> None:
        """A worker that outlived its killed actor would keep the GPU's memory."""

        def watch() -> None:
            psutil.Process(pid).wait()
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def join_sync(self, message: str) -> None:
        join = JoinSync.model_validate_json(message)
        names = {name for name, _, _ in live_shards(self.model_runner.get_model())}
        if self.model_config.hf_config.tie_word_embeddings:
            names.remove(HEAD)
        self._weight_receiver = WeightReceiver(join.link, self.device, join.first_receiver + self.rank, names)

    @torch.no_grad()
    def receive_weights(self) -> str:
        model = self.model_runner.get_model()
        for tensors in self._weight_receiver.receive():
            model.load_weights(tensors)
        self.renew_derived_weights()
        return SHARD_CHECKSUMS.dump_json(shard_checksums(list(live_shards(model)))).decode()

    def renew_derived_weights(self) -> None:
        if self.device.type == "cpu":  # The head computes with a packed copy there.
            head = self.model_runner.get_model().lm_head
            head.quant_method.process_weights_after_loading(head)


def live_shards(model: Any) -> Iterator[Shard]:
    """This rank's part of each Hugging Face tensor, found without the loader that it is meant to check."""
    for path, module in model.named_modules(remove_duplicate=False):
        parent, _, own_name = path.rpartition(".")
        for kind in ("weight", "bias"):
            if (tensor := module._parameters.get(kind)) is None:
                continue
            if isinstance(module, QKVParallelLinear | MergedColumnParallelLinear):
                names = model.packed_modules_mapping[own_name]
                parts = tensor.split([size // module.tp_size for size in module.output_sizes])
                # With more ranks than key-value heads, neighbouring ranks hold the same head.
                kv_rank = module.tp_rank // getattr(module, "num_kv_head_replicas", 1)
                for name, part, rank in zip(names, parts, (module.tp_rank, kv_rank, kv_rank), strict=False):
                    yield f"{parent}.{name}.{kind}", part, (rank * len(part), 0)
            elif isinstance(module, RowParallelLinear) and kind == "weight":
                yield f"{path}.{kind}", tensor, (0, module.tp_rank * tensor.shape[1])
            elif isinstance(module, VocabParallelEmbedding):
                indices = module.shard_indices  # The vocabulary is padded.
                if indices.num_org_elements:
                    yield (
                        f"{path}.{kind}",
                        tensor[: indices.num_org_elements],
                        (indices.org_vocab_start_index, 0),
                    )
            else:
                yield f"{path}.{kind}", tensor, (0, 0)
