"""The kinds of drafter, each with what it needs. The workers have a class for each `drafter`."""

from typing import NamedTuple

from ..values import Needs


class Kind(NamedTuple):
    drafter: str
    needs: Needs


SEQUENTIAL = Kind("sequential", Needs(can_trim=True))
HYBRID = Kind("hybrid", Needs(recurrent=True))
PARALLEL = Kind("parallel", Needs(parallel=True))
PARALLEL_HYBRID = Kind("parallel hybrid", Needs(parallel=True, recurrent=True))
PARALLEL_HEAD = Kind("parallel head", Needs(parallel=True, target_features=True, reads_ahead=True))
FUSED_PARALLEL = Kind("fused parallel", Needs(parallel=True, target_features=True))
STATELESS = Kind("stateless", Needs(kv_cache=False, target_features=True))
COPYING = Kind("copying", Needs(kv_cache=False, parallel=True))
# One of vLLM's own speculators. Its config says whether it is parallel.
VLLM_HEAD = Kind("vLLM's head", Needs(target_features=True, joins_collectives=True))
