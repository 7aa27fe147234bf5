"""Times each named case on Paceline and on its peer, and prints their ratio and peak memory.

Without a GPU, random models and their workloads are by default miniatures, which show only that a case runs.
"""

import argparse
import json
import sys
import traceback
from contextlib import closing
from dataclasses import replace

from benchmarks.jobs.cases import CASES, PRETRAINED
from benchmarks.jobs.sides import Sides
from benchmarks.measuring import print_setting, print_table
from benchmarks.random_models import free_disk_if_short
from benchmarks.shapes import NAMES
from benchmarks.workloads import DEVICE, WORKLOADS

_HEADER = ["Seconds", "Tokens sampled", "Seconds to the end of step 1", "Peak, GiB"]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.jobs", description=__doc__)
    repeated = {"action": "append", "default": [], "metavar": "KEY=VALUE"}
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--set", **repeated, help="a key of the job, such as steps=6")
    parser.add_argument(
        "--cost-of", **repeated, help="compare the job with this key and without it, on samples of one length"
    )
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="other settings for TRL")
    parser.add_argument("--shape", choices=NAMES, help="another shape for the model")
    parser.add_argument(
        "--full-size",
        action="store_true",
        help="no miniatures; meant for `export`, which then needs 16 GB of memory and 32 GB of disk",
    )
    parser.add_argument("--no-peer", action="store_true", help="run only Paceline")
    return parser.parse_args()


def adjusted(case, arguments):
    case = replace(case.with_keys(*arguments.set), model=arguments.shape or case.model)
    if DEVICE == "cpu" and case.model != PRETRAINED and not arguments.full_size:
        case = replace(case, workload=WORKLOADS[0], image_side=min(case.image_side, 64), miniature=True)
    if arguments.cost_of:
        if case.workload:  # Truncated sampling would change a random model's lengths.
            case = replace(case, workload=replace(case.workload, cap=case.workload.median))
        return replace(case.with_keys(*arguments.cost_of), target=None, baseline=replace(case, baseline=None))
    return replace(case, baseline=case.baseline and adjusted(case.baseline, arguments))


def ratio(ours, peer):
    """Where each side draws its own samples, times are compared per token."""
    volume = ours.tokens / peer.tokens if ours.tokens and peer.tokens else 1
    return volume * peer.seconds / ours.seconds


def shown(value, form):
    return "" if value is None else format(value, form)


def measured(name, case, sides, *, with_peer):
    """Prints each side as it ends, so that a run that is cut short leaves its figures."""
    done = []
    for side in sides.of(case):
        done.append(side)
        cells = (
            (side.seconds, ".2f"),
            (side.tokens, ",.0f"),
            (side.start_seconds, ".1f"),
            (side.peak_gib, ".1f"),
        )
        print_table([name, *_HEADER], [[side.name, *(shown(*cell) for cell in cells)]])
        if side.details:
            print(f"{side.details}\n", flush=True)
        if not with_peer:
            return None
    ours, peer = done
    print(f"{name}: the ratio is {ratio(ours, peer):.2f}\n", flush=True)
    costs = (
        f"{side.seconds:.2f} s" + (f", {side.peak_gib:.1f} GiB" if side.peak_gib else "") for side in done
    )
    return [name, peer.name, *costs, f"{ratio(ours, peer):.2f}", shown(case.target, ".3g")]


def main():
    arguments = parse_arguments()
    print_setting("trl", "transformers", "ray", *(["vllm", "liger-kernel"] if DEVICE == "cuda" else []))
    rows, failed = [], []
    with closing(Sides(arguments.trl)) as sides:
        for name in arguments.cases:
            free_disk_if_short()
            try:
                case = adjusted(CASES[name], arguments)
                rows.append(measured(name, case, sides, with_peer=not arguments.no_peer))
            except Exception:  # The other cases are still worth their time.
                traceback.print_exc()
                failed.append(name)
    if not arguments.no_peer:
        print_table(["Case", "Peer", "Paceline's cost", "The peer's", "Ratio", "Target"], rows)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
