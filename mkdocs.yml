site_name: Covey
site_description: Post-train language models by reinforcement learning on verifiable rewards
site_dir: build/site

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Getting started: [index.md, tutorial.md, migrating.md]
  - Setting up a run: [configuration.md, data.md, rewards.md, models.md, tasks.md]
  - Training methods: [algorithms.md, papers.md, new-method.md, distillation.md, sft.md, recall.md]
  - Multi-turn training: [agents.md, environments.md]
  - Understanding results: [runs.md, using.md, serving.md, compare.md, diff.md]
  - Hardware: [scaling.md, benchmarks.md]
  - Reference: [reference.md, api.md, architecture.md]
