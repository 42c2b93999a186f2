"""The adapter for Keras. Keras itself is imported only once a model is given."""

from jaxpack.trainers._keras.model import packed_model

__all__ = ["packed_model"]
