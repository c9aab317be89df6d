"""What plans may do with `Documents` that a user may not. It is not public."""

from ringfence.documents.service import Documents
from ringfence.documents.shelf import Shelf


def shelf_of(documents: Documents) -> Shelf:
    return documents._shelf
