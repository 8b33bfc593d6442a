site_name: BagShift
site_description: Measure how patch selection changes what a whole-slide model predicts.
strict: true
# Plain file names let site/index.html open without a server.
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  runtime_docstrings.py
  __pycache__/
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  # That would load a script from another host. Code is coloured when the site is built instead.
  highlightjs: false
  navigation_depth: 3
extra_css: [site.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/runtime_docstrings.py]
            filters: ["!^_", "!^model_config$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Start:
      - BagShift: README.md
      - Tutorial: tutorial.md
      - Glossary: glossary.md
  - Guides:
      - auditing.md
      - gates.md
      - heatmaps.md
      - reading-less.md
      - deployment.md
      - training.md
      - study.md
      - mlflow.md
      - extracting.md
      - paper.md
      - extending.md
  - Inputs and outputs:
      - features.md
      - inputs.md
      - models.md
      - selectors.md
      - report.md
      - outputs.md
  - Reference:
      - commands.md
      - api.md
      - method.md
      - validation.md
      - performance.md
      - CHANGELOG.md
