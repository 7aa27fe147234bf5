"""vLLM's tensor-parallel ranks, all on the one GPU that the replica sees."""

import os
import uuid

from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids

from paceline.workers.rollout.vllm_engine.burst_worker import BurstWorker


class SharingWorker(BurstWorker):
    def __init__(self, vllm_config, **options):
        os.environ["NCCL_HOSTID"] = uuid.uuid4().hex
        parallel = vllm_config.parallel_config
        ids = [current_platform.visible_device_id_to_physical_device_id(0)] * parallel.tensor_parallel_size
        set_assigned_physical_gpu_ids(ids)
        parallel.assigned_physical_gpu_ids = ids
        super().__init__(vllm_config=vllm_config, **options)
