"""The values that the loop, tools and models exchange. Users get them from `ringfence.models`."""

from ringfence._messages.protocol import (
    Emit,
    Kind,
    Model,
    ModelReply,
    ModelRequest,
    ModelSettings,
    ToolSpec,
)
from ringfence._messages.values import Image, Message, ToolCall

__all__ = [
    "Emit",
    "Image",
    "Kind",
    "Message",
    "Model",
    "ModelReply",
    "ModelRequest",
    "ModelSettings",
    "ToolCall",
    "ToolSpec",
]
