# For Zensical, in the format of mkdocs.yml. site.py completes `nav`.
site_name: cachewatch
use_directory_urls: false  # so that it can be read from the disk

# A page that is not listed joins "Guides", or "Start" if it is a tutorial.
nav:
  - Start:
      - index.md
      - tutorials/juju-wait.md
      - tutorials/web-app.md
      - tutorials/shared-cache.md
      - tutorials/operator.md
  - Guides:
      - python-api.md
      - command-line.md
      - configuration.md
      - guarantees.md
      - juju.md
      - kubernetes.md
      - paths.md
      - expressions.md
      - http.md
      - operations.md
  - Reference: [reference.md]

theme:
  name: material
  font: false  # they would come from the network
  features: [content.code.copy, navigation.tabs, navigation.top, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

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
          options:
            members: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 90
            # reference/ makes these tables.
            show_docstring_attributes: false
            show_docstring_parameters: false
            docstring_options: {warnings: false}
