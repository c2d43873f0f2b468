site_name: precision-zoo
site_description: Declarative precision policies for JAX, and a Flax NNX model zoo
theme:
  name: mkdocs
  highlightjs: false # it would be fetched from elsewhere
nav:
  - index.md
  - Train: [pretraining.md, chat.md, preferences.md, lora.md, experts.md, classifier.md, python.md, serving.md]
  - Use the library: [policies.md, recipes.md]
  - Choose and scale: [presets.md, memory.md, pods.md]
  - Commands:
      - commands/train.md
      - commands/compare.md
      - commands/plan.md
      - commands/calibrate.md
      - commands/preview.md
      - commands/prepare.md
      - commands/evaluate.md
      - commands/predict.md
      - commands/sample.md
      - commands/export.md
  - Reference: [config.md, models.md, data.md, fields.md, formats.md, fp8.md, scaling.md, diagnostics.md]
  - Figures: [results.md, accelerator.md]
  - API: [api/policies.md, api/zoo.md]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
