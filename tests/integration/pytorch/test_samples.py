"""torch's own OpInfo samples: each gives the CPU's results and gradients, or raises."""

import collections
import os

import pytest
import torch
from support.torch_samples import outcomes
from torch.testing._internal.common_methods_invocations import op_db

# With these, some samples raise: with the second group, only in place or with `out=`.
RAISING = set(
    """
    _batch_norm_with_update _segment_reduce hash_tensor histogramdd linalg.ldl_solve sparse.mm sparse.sampled_addmm
    to_sparse

    _native_batch_norm_legit addbmm geqrf histogram linalg.lstsq linalg.solve linalg.solve_ex native_batch_norm
    """.split()  # noqa: SIM905
)
PARTS = 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(PARTS))
def test_no_sample_is_wrong(cpu_workers, part, capsys):
    more = bool(os.environ.get("FARSIDE_TESTS_MORE_SAMPLES"))
    plan = {torch.float32: 2}
    if more:
        plan = {torch.float32: 8, **dict.fromkeys((torch.int64, torch.bool, torch.bfloat16, torch.complex64), 2)}
    counts, surprises = collections.Counter(), []
    for op in op_db[part::PARTS]:
        for dtype, most in plan.items():
            for verdict, detail in outcomes(op, dtype, most):
                counts[verdict] += 1
                if verdict == "wrong" or (verdict == "raised" and op.name not in RAISING and not more):
                    surprises.append(f"{op.full_name} {dtype} {verdict}: {detail}")
    with capsys.disabled():
        print(f" {dict(counts)} ", end="")
    assert surprises == []
    assert counts["passed"] > 0.95 * counts.total() > 400
