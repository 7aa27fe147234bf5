"""What a weight sync costs the samples in flight, whose KV cache is computed again halfway through.

`python -m benchmarks.reprefill [SIZE]`
"""

import sys

from benchmarks.measuring import in_own_process, print_table
from benchmarks.random_models import prepared_model
from benchmarks.workloads import WORKLOADS


def main(size="0.6B"):
    workload = WORKLOADS[0]
    model = str(prepared_model(size, workload))
    synced, plain = in_own_process("benchmarks.generators:with_and_without_a_sync", model, workload.name)
    cells = (f"{seconds:.2f}" for seconds in (synced, plain, synced - plain))
    print_table([size, "With a sync, s", "Without, s", "Its cost, s"], [[workload.name, *cells]])


if __name__ == "__main__":
    main(*sys.argv[1:])
