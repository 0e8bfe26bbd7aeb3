# This job runs the pull request's code, so it has no secret and can write nothing. pr-comment.yml posts.
name: pr

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: pr-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  compare:
    # The variable OPBENCH_RUNNER names a runner's label, such as gpu. Forks get a hosted runner.
    runs-on: ${{ github.event.pull_request.head.repo.full_name == github.repository && vars.OPBENCH_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0
          persist-credentials: false

      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/pip" install -r .github/opbench.txt
          if [ -f requirements.txt ]; then "$RUNNER_TEMP/venv/bin/pip" install -r requirements.txt; fi

      - name: Compare with the base
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: opbench pr params/pr.yaml --base "$BASE" --results "$RUNNER_TEMP/results"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: opbench-pr
          path: ${{ runner.temp }}/results/latest/
          retention-days: 14
