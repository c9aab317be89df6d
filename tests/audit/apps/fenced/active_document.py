"""Each request has its own active document."""

from ringfence import Agent, RequestContext, tool

DOCUMENTS = {"notes": "Buy milk.", "contract": "Pay by June."}


@tool
def read_document(ctx: RequestContext) -> str:
    """Read the active document."""
    return DOCUMENTS[ctx.document]


agent = Agent(tools=[read_document])


async def handle(model, document_id):
    async with RequestContext(document=document_id, model=model):
        return (await agent.run("What does it say?")).output
