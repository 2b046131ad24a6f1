site_name: qdqsel
theme: readthedocs
exclude_docs: |
  generate.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tutorial.md
  - How to:
      - programs.md
      - model.md
      - lengths.md
      - caches.md
      - recipes.md
      - llm.md
      - running.md
      - devices.md
  - Reference:
      - commands.md
      - python.md
      - formats.md
      - files.md
      - verified.md
      - speed.md
      - decisions.md
      - reasons.md
      - operators.md
      - tolerances.md
      - benchmarks.md
      - limits.md
      - architecture.md
