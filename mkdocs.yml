site_name: ringfence
site_description: Run many AI agent loops at once, without any of them seeing another's state.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start: [index.md, tutorial.md, from-globals.md, cli.md]
  - Build: [context.md, tools.md, agents.md, models.md, registry.md, batches.md]
  - Keep state: [storage.md, durable.md, documents.md, memory.md, plans.md]
  - Connect: [mcp.md, a2a.md, assign.md, other-loops.md]
  - Deploy: [web.md, schedulers.md, money.md, observability.md, upgrading.md]
  - Find leaks: [testing.md, audit.md]
  - Reference:
      - architecture.md
      - specification.md
      - limits.md
      - performance.md
      - reference/api.md
      - reference/a2a.md
