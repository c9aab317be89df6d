"""Messages, the `Model` protocol, and the providers."""

from importlib import import_module
from typing import TYPE_CHECKING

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
from ringfence.models.tariff import Price

if TYPE_CHECKING:
    from ringfence.models.anthropic import AnthropicModel
    from ringfence.models.fallback import FallbackModel
    from ringfence.models.ollama import OllamaModel
    from ringfence.models.openai import OpenAIModel
    from ringfence.models.scripted import ScriptedModel
else:

    def __getattr__(name: str) -> type:
        """A kind of model is loaded when it is asked for, or it would slow every import."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name.removesuffix('Model').lower()}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
