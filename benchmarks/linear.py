"""Times the CPU matrix product against two peers in the same run.

    python benchmarks/linear.py [--rows 1,6,16,32,512] [--dtype bfloat16] [--weights int4]

The matrices have the shapes of SmolLM2-1.7B's layers, and enough of them to overflow the caches.
The peers are torch summing the same bytes, and torch's own product in float32.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from vllm_volley import ops
from vllm_volley.ops import cpu
from vllm_volley.ops.cpu.memory import allocate_together
from vllm_volley.ops.cpu.packing import pack, pack_quantized, quantize
from vllm_volley.ops.linear import Packed
from vllm_volley.ops.weight_formats import FORMATS, INT4, INT8, TO_INT8, Rounding

LAYER = [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]


def interleaved(jobs: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median seconds for each job. They take turns, so that noise falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def packed_as(name: str, weight: torch.Tensor) -> Packed:
    """The codes of an integer format stand in for a float format's, which take the same time."""
    if name == "original":
        packed = pack(weight)
    else:
        kind = INT8 if FORMATS[name].bits == 8 else INT4
        matrix = quantize(weight, TO_INT8 if name in ("int8", "float8") else Rounding(kind, 32))
        packed = pack_quantized(matrix._replace(format=FORMATS[name]))
    return packed.map(lambda it: allocate_together([it.shape], it.dtype)[0].copy_(it))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", default="1,6,16,32,512")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--weights", default="original", choices=FORMATS)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    dtype, counts = getattr(torch, args.dtype), [int(count) for count in args.rows.split(",")]

    cpu.install()
    plain = [torch.randn(shape) for shape in LAYER] * args.layers
    packed = [packed_as(args.weights, weight.to(dtype)) for weight in plain]
    storage = [tensor for matrix in packed for tensor in matrix.tensors]
    inputs = {width: torch.randn(max(counts), width) for _, width in LAYER}
    narrow = {width: x.to(dtype) for width, x in inputs.items()}
    out = torch.empty(max(counts), max(outputs for outputs, _ in LAYER), dtype=dtype)

    def volley(count: int) -> None:
        for weight, matrix in zip(plain, packed, strict=True):
            outputs, width = weight.shape
            ops.linear(out[:count, :outputs], narrow[width][:count], None, *matrix)

    jobs: dict[str, Callable[[], object]] = {
        "read": lambda: [weights.flatten().view(torch.float32).sum() for weights in storage],
        "torch": lambda: [inputs[weight.shape[1]] @ weight.T for weight in plain],
    }
    seconds = interleaved(jobs | {str(n): partial(volley, n) for n in counts}, args.repeats)

    gigabytes = sum(weights.nbytes for weights in storage) / 1e9
    gigaflop = 2 * sum(weight.numel() for weight in plain) / 1e9
    print(f"{cpu.library.chosen()}, {torch.get_num_threads()} threads, {gigabytes:.2f} GB")
    print(f"torch reads them at {gigabytes / seconds['read']:.1f} GB/s")
    print(f"{'rows':>5}{'ms':>9}{'GB/s':>7}{'GFLOP/s':>9}{'vs read':>9}{f'vs {counts[0]} row':>10}")
    for count in counts:
        took = seconds[str(count)]
        print(
            f"{count:5}{took * 1e3:9.1f}{gigabytes / took:7.1f}{gigaflop * count / took:9.0f}"
            f"{took / seconds['read']:8.2f}x{took / seconds[str(counts[0])]:9.2f}x"
        )
    ratio = seconds[str(max(counts))] / seconds["torch"]
    print(f"{max(counts)} rows take {ratio:.2f}x the time of torch's float32 product")


if __name__ == "__main__":
    main()
