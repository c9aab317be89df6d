"""Versioned text documents, and the tools with which an agent works on the active one."""

from ringfence.documents.service import Documents
from ringfence.documents.shelf import Document, DocumentInfo

__all__ = ["Document", "DocumentInfo", "Documents"]
