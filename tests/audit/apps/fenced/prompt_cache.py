"""The arguments are the key, and the application chooses to share the cache."""

from ringfence import PromptCache, RequestContext, cached_prompt

cache = PromptCache(maxsize=64)


@cached_prompt
def base_prompt(language: str, tool_names: tuple[str, ...]) -> str:
    return f"Answer in {language}. Tools: {', '.join(tool_names)}."


def handle(language, tool_names):
    with RequestContext(prompt_cache=cache):
        return base_prompt(language, tool_names)
