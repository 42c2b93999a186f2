"""Make a tunix trainer or a Keras model run its padded batches packed. Neither is imported."""

from jaxpack.trainers._api import disable_packing, enable_packing, stats
from jaxpack.trainers._packing import TrainerStats

__all__ = ["TrainerStats", "disable_packing", "enable_packing", "stats"]
