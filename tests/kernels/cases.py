"""The one list of cases for the speculation ops on every accelerator. It needs only torch.

A case takes the implementations, a device, and a function that runs a launch, and asserts.
"""

import itertools
import random
from functools import partial

import torch

from vllm_volley import ops

GUARD = 64


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def starts_of(counts):
    return int32([0, *itertools.accumulate(counts)])


def against_reference(op, arguments, implementations, device, run):
    def moved(value):  # It keeps the gaps between rows, and the offset.
        if not isinstance(value, torch.Tensor):
            return value
        whole = value if value._base is None else value._base
        layout = value.shape, value.stride(), value.storage_offset()
        return whole.to(device, copy=True).as_strided(*layout)

    actual, buffers = {name: moved(value) for name, value in arguments.items()}, {}
    for name in op.writes:
        buffers[name] = actual[name].new_empty(actual[name].numel() + 2 * GUARD)
        actual[name] = buffers[name][GUARD:-GUARD].view(actual[name].shape)

    def launch():
        for buffer in buffers.values():
            buffer.fill_(123)
        getattr(implementations, op.name)(**actual)

    run(launch, lambda: [buffer.fill_(0) for buffer in buffers.values()])
    op.reference(**arguments)
    for name, buffer in buffers.items():
        assert torch.equal(actual[name].cpu(), arguments[name]), f"{name} differs"
        assert (torch.cat([buffer[:GUARD], buffer[-GUARD:]]) == 123).all(), f"{name} overran"


def layout_arguments(num_reqs, longest, num_drafts, shift, block_size):
    sources = [random.randint(1, longest) for _ in range(num_reqs)]
    rows = [count + random.randint(0, num_drafts) for count in sources]
    wide = torch.int64
    return {
        "input_ids": torch.zeros(sum(rows), dtype=torch.int32),
        "positions": torch.zeros(sum(rows), dtype=wide),
        "source_rows": torch.zeros(sum(rows), dtype=torch.int32),
        "slot_mapping": torch.zeros(sum(rows), dtype=wide),
        "seq_lens": int32([0] * num_reqs),
        "sample_indices": torch.zeros(num_reqs, num_drafts, dtype=wide),
        "query_start_loc": starts_of(rows),
        "first_positions": torch.randint(200, (num_reqs,)),
        "source_ids": torch.randint(1000, (sum(sources),), dtype=torch.int32),
        "source_starts": starts_of(sources[:-1]),
        "num_kept": int32([random.randint(shift, count) for count in sources]),
        "next_tokens": torch.randint(1000, (num_reqs,)),
        "mask_token_id": 1001,
        "shift": shift,
        # Slots pass 2 ** 31, and the table has spare rows and columns.
        "block_table": torch.randint(2**30, (num_reqs + 2, 99), dtype=torch.int32)[:, :90],
        "block_size": block_size,
    }


def layout(*settings, **where):
    against_reference(ops.lay_out_draft, layout_arguments(*settings), **where)


def verify_arguments(vocab_size, dtype, counts, rule, spoilt=False):
    """`counts` gives each request's rows. Drafts are the best token, a likely one, or junk."""
    total = sum(counts)
    # Every row starts at another alignment.
    logits = (torch.randn(total, vocab_size + 3) * 2).to(dtype)[:, 1 : 1 + vocab_size]
    # Rows run from flat to peaked, so that both halves of the typical threshold decide some.
    likely = torch.randint(vocab_size, (total, 6))
    logits.scatter_(1, likely, (torch.rand(total, 1) * 8 + torch.rand(total, 6) * 4 + 8).to(dtype))
    if spoilt:
        logits[0::7, :-2] = -torch.inf
        logits[1::7, [vocab_size // 2, -1]] = torch.nan
        logits[2::7] = -torch.inf
        logits[3::7, [vocab_size // 3, vocab_size // 3 + 1, -1]] = 30
        logits[4::7, 1::2] = -torch.inf
        logits[5::7, -1] = torch.inf
    samples = likely[:, 0].clone() if "sampled" in rule else None
    best = logits.argmax(1) if samples is None else samples
    guesses = [
        random.choices([int(token), int(other), -1, vocab_size], [14, 8, 1, 1])[0]
        for token, other in zip(best, likely[:, 1], strict=True)
    ]
    return {
        "sampled": torch.zeros(len(counts), max(counts) + 1, dtype=torch.int64),
        "num_sampled": int32([0] * len(counts)),
        "logits": logits,
        "inputs": int32(guesses).roll(1),
        "cu_num_logits": starts_of(counts),
        "samples": samples,
        "typical": torch.arange(len(counts)) % 4 != 3 if "typical" in rule else None,
        "threshold": 0.09,
        "alpha": 0.3,
    }


def verification(*settings, **where):
    against_reference(ops.verify, verify_arguments(*settings), **where)


def drafts_at_the_bar(vocab_size, **where):
    """Each draft's probability is 2% above or below its threshold, in rows from flat to peaked."""
    arguments = verify_arguments(vocab_size, torch.float32, [2] * 8, "typical")
    logits, drafts = arguments["logits"][::2], torch.randint(vocab_size, (8, 1))
    logits.normal_().mul_(torch.tensor([1, 1, 3, 3, 5, 5, 30, 30])[:, None])
    for _ in range(9):  # The threshold moves with the draft.
        entropy = torch.special.entr(logits.softmax(1)).sum(1)
        wanted = (0.3 * torch.exp(-entropy)).clamp(max=0.09) * torch.tensor([1.02, 0.98] * 4)
        others = logits.scatter(1, drafts, -torch.inf).logsumexp(1)
        logits.scatter_(1, drafts, (others + wanted.logit())[:, None])
    arguments["inputs"][1::2], arguments["typical"][:] = drafts[:, 0], True
    against_reference(ops.verify, arguments, **where)
    assert arguments["num_sampled"].tolist() == [2, 1] * 4


def copy(memory, copies, implementations, run, undo):
    offsets = torch.tensor(copies, dtype=torch.int64, device=memory.device).view(-1, 3).T
    arguments = *(memory.data_ptr() + offsets[:2]).contiguous(), offsets[2].contiguous()
    run(lambda: implementations.batch_memcpy(*arguments), undo)


def copying(name, implementations, device, run):
    copies = COPIES[name]()
    size = max([0, *(max(source, to) + count for source, to, count in copies if count)]) + GUARD
    before = torch.randint(256, (size,), dtype=torch.uint8)
    expected, memory = before.clone(), before.to(device, copy=True)
    for source, to, count in copies:
        expected[to : to + count] = before[source : source + count]
    copy(memory, copies, implementations, run, lambda: memory.copy_(before))
    assert torch.equal(memory.cpu(), expected)


def scattered(count, sizes, skews):
    """The sources overlap one another."""
    copies, end = [], 2 * max(sizes) + 1024
    for size in [*sizes, *random.choices(sizes, k=count - len(sizes))]:
        end += random.choice([0, 1, 3, 64])
        copies.append((random.randrange(50) * 16 + (end + random.choice(skews)) % 16, end, size))
        end += size
    return random.sample(copies, len(copies))


def shifted(size):
    distances = [-40000, -16, -4, -1, 0, 1, 4, 16, 97, 40000]
    starts = range(50003, 10**7, size + 100000)
    return [(at, at + distance, size) for at, distance in zip(starts, distances, strict=False)]


COPIES = {
    "none": list,
    "empty, at wild addresses": lambda: [(0, 32, 16), (-(2**45), 40, 0), (33, 2**45, 0)],
    "any alignment": lambda: scattered(40, [0, 1, 15, 17, 4097, 32768, 70001], [0, 0, 4, 1]),
    "one large among many small": lambda: [
        *scattered(530, [0, 0, 0, 0, 0, 3, 48], [0, 1]),
        (10**5, 10**6, 900000),
    ],
    "short shifts onto themselves": partial(shifted, 100),
    "long shifts onto themselves": partial(shifted, 70003),
}


def copying_past_two_gibibytes(implementations, device, run):
    size, to = 2**31 + 77, 2**31 + 129
    memory = torch.empty(to + size + 1, dtype=torch.uint8, device=device)
    marks = torch.tensor([*range(0, size, 2**26 - 1), 2**31 - 1, 2**31, size - 1], device=device)
    memory[1 + marks] = torch.arange(1, len(marks) + 1, dtype=torch.uint8, device=device)
    memory[to + marks], memory[size + 1], memory[to - 1], memory[-1] = 0, 255, 0, 0
    copy(
        memory, [(1, to, size)], implementations, run, lambda: memory.index_fill_(0, to + marks, 0)
    )
    assert torch.equal(memory[to + marks], memory[1 + marks])
    assert memory[to - 1] == memory[-1] == 0


RULES = ("greedy", "typical", "sampled", "sampled typical")
FLOATS = (torch.bfloat16, torch.float32, torch.float16)
MIXED = [1, 4, 2, 1, 3, 3]  # Two of these have no drafts.
CASES = [
    *(partial(copying, name) for name in COPIES),
    *(
        partial(layout, *shape, shift, block_size)
        for shift in (0, 1)
        for *shape, block_size in [(1, 1, 1, 16), (9, 6, 5, 16), (4, 700, 8, 48), (3, 4, 0, 128)]
    ),
    *(
        partial(verification, vocab_size, dtype, MIXED, rule, spoilt)
        for vocab_size, dtype in zip((49152, 128256, 151936), FLOATS, strict=True)
        for rule, spoilt in (("greedy", True), ("typical", False), ("sampled typical", True))
    ),
    *(
        partial(verification, vocab_size, dtype, counts, rule, spoilt)
        for vocab_size, dtype, counts, spoilt in (
            (7, FLOATS[0], [1, 1], False),
            (1001, FLOATS[2], [2] * 14 + [40], True),
            (3000, FLOATS[1], [2] * 30, False),
        )
        for rule in RULES
    ),
    *(partial(drafts_at_the_bar, vocab_size) for vocab_size in (50, 49152)),
]
IN_ASCEND_C = copying, layout
# Too slow for Triton's interpreter.
LARGE = [partial(copying_past_two_gibibytes)]


def check(cases, implementations, device="cpu", run=lambda launch, undo: launch()):
    for seed, case in enumerate(cases):
        random.seed(seed)
        torch.manual_seed(seed)
        try:
            case(implementations=implementations, device=device, run=run)
        except AssertionError as error:
            raise AssertionError(f"{case.func.__name__}{case.args}: {error}") from error
    print(f"{len(cases)} cases passed", flush=True)


def in_a_graph(launch, undo):
    """After `undo`, only the replay can have given the result."""
    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    undo()
    graph.replay()
