"""The values that the loop, tools and models exchange. Users get them from `ringfence.models`."""

from ringfence._messages.media import File, Image
from ringfence._messages.protocol import (
    Emit,
    Kind,
    Model,
    ModelReply,
    ModelRequest,
    ModelSettings,
    ToolSpec,
    own_copy,
)
from ringfence._messages.values import Message, ToolCall, compose

__all__ = [
    "Emit",
    "File",
    "Image",
    "Kind",
    "Message",
    "Model",
    "ModelReply",
    "ModelRequest",
    "ModelSettings",
    "ToolCall",
    "ToolSpec",
    "compose",
    "own_copy",
]
