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
    copy_nested,
    keep_partial,
    own_copy,
    partial_reply,
)
from ringfence._messages.values import Message, ToolCall, compose, order_of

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
    "copy_nested",
    "keep_partial",
    "order_of",
    "own_copy",
    "partial_reply",
]
