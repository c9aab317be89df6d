"""Messages, the `Model` protocol, and the providers."""

from ringfence.models.messages import Image, Message, ToolCall
from ringfence.models.protocol import Model, ModelReply, ModelRequest, ModelSettings
from ringfence.models.scripted import ScriptedModel

__all__ = [
    "Image",
    "Message",
    "Model",
    "ModelReply",
    "ModelRequest",
    "ModelSettings",
    "ScriptedModel",
    "ToolCall",
]
