"""Pickles, such as a job store holds, find these values under this module's name."""

from ringfence._messages import Image, Message, ToolCall

__all__ = ["Image", "Message", "ToolCall"]
