"""Pickles, such as a job store holds, find these values under this module's name."""

from ringfence._messages import ModelReply, ModelRequest, ModelSettings

__all__ = ["ModelReply", "ModelRequest", "ModelSettings"]
