"""A causal language model on torchtitan, as plain SPMD PyTorch."""

import torch.distributed.fsdp

# torchtitan imports this name, which torch 2.11 lacks; only expert parallelism would use it.
if not hasattr(torch.distributed.fsdp, "DataParallelMeshDims"):
    vars(torch.distributed.fsdp)["DataParallelMeshDims"] = type("DataParallelMeshDims", (), {})
