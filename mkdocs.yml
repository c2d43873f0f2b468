site_name: precision-zoo
site_description: Declarative precision policies for JAX, and a Flax NNX model zoo
theme:
  name: mkdocs
  highlightjs: false # it would be fetched from elsewhere
nav:
  - index.md
  - Library: [policies.md, recipes.md, formats.md, kernels.md, activations.md, offload.md, scaling.md, fp8.md, diagnostics.md]
  - Zoo: [training.md, chat.md, frozen.md, models.md, data.md, planning.md, pods.md]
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
