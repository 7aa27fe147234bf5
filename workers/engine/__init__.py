"""A causal language model, on torchtitan or transformers, as plain SPMD PyTorch."""

import torch.distributed.fsdp

# torchtitan imports this name, which torch 2.11 lacks, for a function that is not used here.
if not hasattr(torch.distributed.fsdp, "DataParallelMeshDims"):
    vars(torch.distributed.fsdp)["DataParallelMeshDims"] = type("DataParallelMeshDims", (), {})
