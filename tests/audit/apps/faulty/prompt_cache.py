"""A prompt and its key are two globals, so a thread can pair its key with another's prompt."""

_cached_prompt = None
_cached_key = None


def base_prompt(language, tool_names):
    global _cached_prompt, _cached_key
    key = (language, tool_names)
    if key != _cached_key:
        _cached_key = key
        _cached_prompt = f"Answer in {language}. Tools: {', '.join(tool_names)}."
    return _cached_prompt
