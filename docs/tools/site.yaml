# For Zensical, in the format of mkdocs.yml. site.py completes `nav`.
site_name: cachewatch
use_directory_urls: false  # so that it can be read from the disk

# In the order of the README's table. A page that is not listed joins "About", or "Start" if it is a tutorial.
nav:
  - Start:
      - index.md
      - tutorials/juju-wait.md
      - tutorials/web-app.md
      - tutorials/shared-cache.md
      - tutorials/operator.md
  - Look:
      - command-line.md
      - page.md
      - history.md
      - columns.md
      - paths.md
      - expressions.md
  - Connect:
      - juju.md
      - kubernetes.md
      - sources.md
  - Program:
      - python-api.md
      - juju-views.md
      - testing.md
  - Serve:
      - configuration.md
      - operations.md
      - http.md
      - replication.md
      - serving-kubernetes.md
      - serving-juju.md
  - Act:
      - alerts.md
      - reconcilers.md
      - jobs.md
      - pools.md
      - steps.md
      - collections.md
      - store.md
  - About:
      - guarantees.md
      - performance.md
      - architecture.md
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
