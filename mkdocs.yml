site_name: Deepity
site_description: Predictive coding networks and feedback networks, compiled for the CPU and the GPU
site_dir: build/site
use_directory_urls: false # so that the site also works from a folder, with no server
hooks: [.ci/mkdocs_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.top, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: indigo }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo }

validation:
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
