"""The tools find their document through a global, so the last request to start wins."""

DOCUMENTS = {"notes": "Buy milk.", "contract": "Pay by June."}
_active_document_id = None


def read_document():
    return DOCUMENTS[_active_document_id]


async def handle(model, document_id):
    global _active_document_id
    _active_document_id = document_id
    await model("What does it say?")
    return read_document()
