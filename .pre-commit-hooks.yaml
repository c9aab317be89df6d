- id: ringfence-audit
  name: ringfence audit
  description: Find state that concurrent requests would share.
  entry: ringfence audit
  language: python
  # A leak can span files, so the whole project is read, and not only what changed.
  pass_filenames: false
  files: (\.py|pyproject\.toml)$
  require_serial: true
