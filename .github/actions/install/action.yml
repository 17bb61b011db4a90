name: Install the harness
description: Installs the checked-out project.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version: "3.15"
    - run: pip install -e .
      shell: bash
