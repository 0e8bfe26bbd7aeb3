# Needs a self-hosted runner with a GPU, and runs once the repository variable OPBENCH_RUNNER names its label.
name: <= names.nightly =>

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: <= names.nightly =>

jobs:
  nightly:
    if: vars.OPBENCH_RUNNER != ''
    runs-on: ${{ vars.OPBENCH_RUNNER }}
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@<= checkout =>
        with:
          submodules: recursive
          persist-credentials: false

      - uses: actions/setup-python@<= setup_python =>
        continue-on-error: true # it has no build for some self-hosted systems, whose own python3 then serves
        with:
          python-version: "<= python =>"

      # Checkout cleans the workspace, so the history and the environment live beside it.
      - name: Install
        env:
          CHOSEN: ${{ vars.OPBENCH_HOME }}
        run: |
          home=${CHOSEN:-$HOME/opbench-nightly}
          mkdir -p "$home/results"
          python3 .github/opbench/install.py "$home/venv"
          echo "$home/venv/bin" >> "$GITHUB_PATH"
          touch "$RUNNER_TEMP/began"
          echo "RESULTS=$home/results" >> "$GITHUB_ENV"

      # A runner that lost its GPU would otherwise pass on the CPU.
      - name: Require a GPU
        run: |
          python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "no CUDA device")'

      # With exec, a cancellation reaches opbench, which seals what it has.
      - name: Validate and time
        timeout-minutes: 330
        run: exec python -m opbench run params/nightly.yaml --results "$RESULTS"

      # Not `latest`: after a kill, that is still last night's run.
      - name: Find tonight's run
        id: tonight
        if: always() && env.RESULTS != ''
        run: |
          file=$(find "$RESULTS" -mindepth 2 -maxdepth 2 -name run.json -newer "$RUNNER_TEMP/began" | sort | tail -n 1)
          if [ -n "$file" ]; then
            run=$(dirname "$file")
            echo "folder=$run" >> "$GITHUB_OUTPUT"
            python -m opbench report "$run" || true
            grep -v '^!\[' "$run/summary.md" >> "$GITHUB_STEP_SUMMARY"
          fi

      - uses: actions/upload-artifact@<= upload =>
        if: always() && steps.tonight.outputs.folder != ''
        with:
          name: opbench-nightly
          path: ${{ steps.tonight.outputs.folder }}
          retention-days: 30
