"""Messages, the `Model` protocol, and the providers."""

from ringfence._messages import (
    File,
    Image,
    Message,
    Model,
    ModelReply,
    ModelRequest,
    ModelSettings,
    ToolCall,
)
from ringfence.models.anthropic import AnthropicModel
from ringfence.models.fallback import FallbackModel
from ringfence.models.ollama import OllamaModel
from ringfence.models.openai import OpenAIModel
from ringfence.models.scripted import ScriptedModel
from ringfence.models.tariff import Price

__all__ = [
    "AnthropicModel",
    "FallbackModel",
    "File",
    "Image",
    "Message",
    "Model",
    "ModelReply",
    "ModelRequest",
    "ModelSettings",
    "OllamaModel",
    "OpenAIModel",
    "Price",
    "ScriptedModel",
    "ToolCall",
]
