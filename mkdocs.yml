site_name: gradtwin
theme: readthedocs
strict: true
validation: {anchors: warn, omitted_files: warn}
site_dir: build/site
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            preload_modules: [twinspec]
            show_root_heading: true
            show_source: false
            show_if_no_docstring: false
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
nav:
  - index.md
  - Check your code:
      - porting.md
      - porting-by-layer.md
      - kernels.md
      - trains-worse.md
      - interop.md
      - parity.md
      - exploring.md
      - parity-method.md
  - Distil:
      - distillation-trainer.md
      - chat-data.md
      - distill.md
      - teacher-cache.md
  - Train:
      - optim.md
      - balance.md
      - stock-loops.md
      - memory.md
      - finetuning.md
      - training.md
      - accelerators.md
      - devices.md
  - Results:
      - results/unseen-code.md
      - results/real-ports.md
      - results/kernel-study.md
      - results/known-bugs.md
      - results/gradcheck-study.md
      - results/balancing.md
      - results/memory.md
      - results/draft-head.md
      - results/training.md
      - benchmarks.md
  - API reference:
      - api/parity.md
      - api/distill.md
      - api/optim.md
      - api/balance.md
      - api/memory.md
      - api/training.md
      - api/models.md
      - api/teacher-cache.md
      - api/hf.md
      - api/devices.md
  - development.md
