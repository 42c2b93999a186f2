"""Run unmodified transformers models packed. Needs the `transformers` extra."""

from jaxpack._core.stats import Stats
from torch_bridge.hf._check.api import check_packed
from torch_bridge.hf._enable import disable_packing, enable_packing, stats
from torch_bridge.hf._forward import packed_forward
from torch_bridge.hf._responses import ResponseScores, response_log_probs
from torch_bridge.hf._sentences import encode

__all__ = [
    "ResponseScores",
    "Stats",
    "check_packed",
    "disable_packing",
    "enable_packing",
    "encode",
    "packed_forward",
    "response_log_probs",
    "stats",
]
