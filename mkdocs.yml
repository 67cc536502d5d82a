# `make docs` builds the manual into build/site. The site requests nothing from the network.
site_name: ucl_fast
site_dir: build/site
use_directory_urls: false  # so that the pages also open as plain files
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/site_hooks.py

theme:
  name: material
  font: false  # the theme's default fonts come from Google
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Learning new classes:
      - guide/tutorial.md
      - guide/discovery.md
      - guide/review.md
      - guide/exchange.md
      - guide/drift.md
      - guide/learner.md
      - guide/inputs.md
      - guide/evaluating.md
      - guide/own-classifier.md
      - guide/deploying.md
  - Detectors and operations:
      - guide/detectors.md
      - guide/ranking.md
      - guide/operations.md
      - guide/migrating.md
  - Research:
      - guide/running.md
      - guide/sweeps.md
      - guide/methods.md
      - guide/extending.md
      - internals/method.md
  - Measurements:
      - results.md
      - benchmarks/performance.md
      - benchmarks/hardware.md
      - Timings of operations: benchmarks/tables-operations.md
      - Timings of detectors: benchmarks/tables-detectors.md
      - Timings of the learner: benchmarks/tables-learner.md
      - Discovery in detail: benchmarks/tables-discovery.md
      - GPU kernel counts: benchmarks/tables-gpu-kernels.md
  - Reference:
      - reference/learner.md
      - reference/inputs.md
      - reference/detectors.md
      - reference/decisions.md
      - reference/operations.md
      - reference/training.md
      - reference/experiments.md
      - reference/commands.md
      - reference/formats.md
  - Development:
      - internals/architecture.md
      - internals/kernels.md
      - internals/contributing.md
      - repository/CHANGELOG.md
