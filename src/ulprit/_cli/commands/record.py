"""Record the PyTorch ops of an unchanged script, for `ulprit diff` to compare with another run."""

import argparse
import sys
from pathlib import Path

from ulprit._results.verdict import EXIT_MISUSE

# The tensors are held in memory until the script ends.
_DEFAULT_MIB = 512
# Twice what the header and a block of the list of ops can take.
_LEAST_MIB = 0.1
# The weights and activations of a model of 8 billion parameters in float32 fit in this.
_MOST_MIB = 1 << 16


def _bytes(text: str) -> int:
    try:
        if _LEAST_MIB <= (value := float(text)) <= _MOST_MIB:
            return int(value * 2**20)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from {_LEAST_MIB} to {_MOST_MIB}")


def add_max_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-size",
        metavar="MIB",
        type=_bytes,
        default=_DEFAULT_MIB << 20,
        help=f"the largest size of a recording; further tensors keep only a digest (default: {_DEFAULT_MIB})",
    )


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="RUN", type=Path, required=True, help="the file to write")
    add_max_size(parser)
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("args", metavar="ARGS", nargs=argparse.REMAINDER, help="passed to the script")


def run(options: argparse.Namespace) -> int:
    from ulprit._drift import comparison, runs

    comparison.require_torch("Recording")
    runs.make_way(options.output)
    from ulprit._drift import recorder

    taken = recorder.record(options.script, options.args, options.max_size)
    runs.save(options.output, *taken)
    about, size = taken.metadata, options.output.stat().st_size / 2**20
    lines = [f"recorded {about['steps']:,} ops in {options.output} ({size:.1f} MiB)"]
    if about["dropped"]:
        lines.append(f"to fit --max-size, {about['dropped']:,} ops keep only digests of some tensors")
    lines += about["blind_spots"]
    if about["status"]:
        lines.append(f"the script failed with status {about['status']}; the recording says so")
    print("".join(f"ulprit: {line}\n" for line in lines), end="", file=sys.stderr)
    return EXIT_MISUSE if about["status"] else 0
