"""All requests share one list, and calls in flight are not counted against the limit."""

MAX_ASSIGNMENTS = 1
_results = []


async def assign(backend, issue_number):
    if len(_results) >= MAX_ASSIGNMENTS:
        return "skipped"
    await backend(issue_number)
    _results.append(issue_number)
    return "assigned"


def assigned():
    return list(_results)
