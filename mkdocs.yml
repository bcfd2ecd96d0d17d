# Built by `make docs` with Zensical, which reads MkDocs' settings.
site_name: xrayprep
site_description: From industrial X-ray images to a dataset that can be trusted, and a defect detector
use_directory_urls: false

theme:
  font: false  # So that the site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [manual.css]

validation:
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., detector]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - how-to/correct-detector-frames.md
      - how-to/import-labels.md
      - how-to/new-part.md
      - how-to/train-on-weld-films.md
      - how-to/grow-a-dataset.md
      - how-to/check-data-in-ci.md
      - how-to/pre-label.md
      - how-to/fine-tune.md
      - how-to/compare-models.md
      - how-to/improve-a-model.md
      - how-to/qualify-a-model.md
      - how-to/set-limits.md
      - how-to/run-without-pytorch.md
      - how-to/run-a-station.md
      - how-to/send-parts-over-http.md
  - Datasets:
      - commands.md
      - images.md
      - formats.md
      - enhancement.md
      - validation.md
      - copies.md
      - report.md
      - outputs.md
      - simulation.md
      - planting.md
      - cluster.md
  - Detector:
      - training.md
      - tiling.md
      - evaluation.md
      - qualification.md
      - review.md
      - detection.md
      - inspection.md
      - station.md
      - serve.md
      - Windows: windows.md
      - shift-reports.md
      - export.md
      - models.md
      - lmhd.md
  - Figures:
      - accuracy.md
      - speed.md
  - Look up:
      - cli.md
      - python.md
      - api.md
      - glossary.md
