"""Writes a small project, and audits it."""

from textwrap import dedent

from ringfence.audit.project import audit


def write(root, files):
    for name, source in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else dedent(source).encode())
    return root


def summary(*paths):
    result = audit(paths)
    assert result.unread == []
    return [f"{each.severity} {each.rule} {each.name}" for each in result.findings]
