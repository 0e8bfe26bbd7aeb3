# The manual as a site, for Zensical. `make docs` builds it through scripts/build_docs.py.
site_name: opbench
use_directory_urls: false  # so that the pages open from disk
validation:
  not_found: warn
  anchors: warn

theme:
  font: false  # fetch nothing from elsewhere
  features: [navigation.sections, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_", "^__call__$"]
            docstring_section_style: list
            docstring_options: {warnings: false}  # one entry may describe several parameters

nav:
  - Start: index.md
  - Guides:
      - guides/triton-kernel.md
      - guides/cuda-extension.md
      - guides/why-slow.md
      - guides/pull-requests.md
      - guides/nightly.md
      - guides/model.md
  - Checking:
      - workbench.md
      - validation.md
      - several-answers.md
  - Speed:
      - timing.md
      - profiling.md
  - Kernels:
      - kernels.md
      - virtual-gpu.md
      - emulator.md
  - Ops:
      - ops.md
      - compute-ops.md
      - quantised.md
      - dispatch.md
      - models.md
  - Runs:
      - runs.md
      - params.md
      - nightly.md
      - slurm.md
      - pull-requests.md
      - github.md
      - history.md
  - Reference:
      - api.md
      - commands.md
      - json.md
      - glossary.md
      - limits.md
      - measured.md
  - Working on opbench:
      - architecture.md
      - testing.md
