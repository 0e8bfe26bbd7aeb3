name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  nightly:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: actions/setup-python@v7
        continue-on-error: true # it has no build for some self-hosted systems, whose own python3 then serves
        with:
          python-version: "3.11"

      # Checkout cleans the workspace, so the history and the environment live beside it.
      - name: Find the history
        env:
          CHOSEN: ${{ vars.OPBENCH_HOME }}
        run: |
          home=${CHOSEN:-$HOME/opbench-nightly}
          mkdir -p "$home/results"
          test -x "$home/venv/bin/pip" || python3 -m venv "$home/venv"  # it refuses to work through a link
          ln -s "$home/venv" .venv
          touch "$RUNNER_TEMP/began"
          echo "RESULTS=$home/results" >> "$GITHUB_ENV"

      # A runner that lost its GPU would otherwise pass on the CPU.
      - name: Require a GPU
        run: |
          make setup
          .venv/bin/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "no CUDA device")'

      # With exec, a cancellation reaches opbench, which seals what it has.
      - name: Validate and time
        timeout-minutes: 330
        run: exec .venv/bin/python -m opbench run params/nightly.yaml --results "$RESULTS"

      # Not `latest`: after a kill, that is still last night's run.
      - name: Find tonight's run
        id: tonight
        if: always() && env.RESULTS != ''
        run: |
          file=$(find "$RESULTS" -mindepth 2 -maxdepth 2 -name run.json -newer "$RUNNER_TEMP/began" | sort | tail -n 1)
          if [ -n "$file" ]; then
            run=$(dirname "$file")
            echo "folder=$run" >> "$GITHUB_OUTPUT"
            .venv/bin/python -m opbench report "$run" || true
            grep -v '^!\[' "$run/summary.md" >> "$GITHUB_STEP_SUMMARY"
          fi

      - uses: actions/upload-artifact@v7
        if: always() && steps.tonight.outputs.folder != ''
        with:
          name: opbench-nightly
          path: ${{ steps.tonight.outputs.folder }}
          retention-days: 30
