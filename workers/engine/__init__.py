"""A causal language model, on torchtitan or transformers, as plain SPMD PyTorch."""

import torch.distributed.fsdp

# torchtitan uses two names that torch 2.11 lacks, both for features that are off here.
vars(torch.distributed.fsdp).setdefault("DataParallelMeshDims", type("DataParallelMeshDims", (), {}))
vars(torch.compiler).setdefault("_is_non_strict_tracing", lambda: False)
