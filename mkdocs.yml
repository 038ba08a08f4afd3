site_name: shapeloss
site_description: Segmentation losses that know about anatomy, for PyTorch
use_directory_urls: false # so that the site can be read from a folder, without a server
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The hook adds index.md, changelog.md and examples/*.md, from files outside docs/.
hooks: [docs/hook.py]
exclude_docs: |
  hook.py
  __pycache__/
watch: [README.md, CHANGELOG.md, examples, src]

nav:
  - Overview: index.md
  - The papers:
      - amplified-target-loss.md
      - shape-feature-loss.md
      - shape-models.md
      - composing.md
  - Training:
      - frameworks.md
      - nnunet.md
      - partial-labels.md
      - conventions.md
  - Tools:
      - correcting.md
      - command-line.md
      - files.md
  - Notebooks:
      - examples/01_amplified_losses.md
      - examples/02_shape_model.md
      - examples/03_shape_feature_loss_3d.md
      - examples/04_composing.md
      - examples/05_partial_labels.md
  - Measurements:
      - results.md
      - speed.md
  - API reference:
      - api/amplified-losses.md
      - api/shape-losses.md
      - api/partial-labels.md
      - api/composing.md
      - api/shape-models.md
      - api/functional.md
      - api/metrics.md
      - api/io.md
      - api/plot.md
      - api/synthetic.md
      - api/monai.md
      - api/nnunet.md
  - Project:
      - contributing.md
      - citations.md
      - changelog.md

theme:
  name: material
  font: false # the reader's own fonts, and no request to another site
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    primary: blue grey
    accent: deep orange

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_", "!^extra_repr$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
