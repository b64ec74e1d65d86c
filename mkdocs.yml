site_name: trtfleet
site_dir: build/site
# Pages also open from the disk, and fetch nothing from elsewhere.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
extra_css: [tools/site.css]
exclude_docs: "*.py*"
hooks: [docs/tools/site_links.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/choose-a-gpu.md
      - how-to/size-a-service.md
      - how-to/recover-int8-accuracy.md
      - how-to/debug-an-engine.md
      - how-to/gate-an-upgrade.md
      - how-to/run-on-a-cluster.md
      - troubleshooting.md
  - Topics:
      - campaign.md
      - models-and-data.md
      - tasks.md
      - quantization.md
      - training.md
      - measurement.md
      - results.md
      - report.md
      - serving.md
      - recommender.md
      - import.md
      - cluster.md
  - Reference:
      - glossary.md
      - reference/commands.md
      - reference/campaign.md
      - reference/training.md
      - reference/columns.md
      - reference/python.md
  - The project:
      - benchmarks.md
      - architecture.md
