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
  - Components:
      - distill.md
      - distillation-trainer.md
      - teacher-cache.md
      - draft-head.md
      - optim.md
      - balance.md
      - stock-loops.md
      - memory.md
      - finetuning.md
      - training.md
      - devices.md
      - accelerators.md
  - The harness:
      - porting.md
      - porting-by-layer.md
      - interop.md
      - kernels.md
      - trains-worse.md
      - parity.md
      - exploring.md
      - parity-method.md
      - real-ports.md
      - gradcheck-study.md
      - kernel-study.md
      - known-bugs.md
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
