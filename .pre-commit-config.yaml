# The checks of .ci/run but for the tests, with the versions in .venv. CONTRIBUTING.md says how to turn them on.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: .venv/bin/ruff check --fix, language: system, types_or: [python, jupyter]}
      - {id: format, name: format, entry: .venv/bin/ruff format, language: system, types_or: [python, jupyter]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false}
      - {id: layers, name: layers, entry: .venv/bin/lint-imports, language: system, types: [python], pass_filenames: false}
