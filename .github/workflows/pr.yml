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
      # GitHub's merge of the branch into its base, which is the merge's first parent.
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false

      - uses: actions/setup-python@v7
        continue-on-error: true # it has no build for some self-hosted systems, whose own python3 then serves
        with:
          python-version: "3.11"

      - name: Compare with the base
        run: make pr BASE="$(git rev-parse HEAD^1)" RESULTS="$RUNNER_TEMP/results"

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: opbench-pr
          path: ${{ runner.temp }}/results/latest/
          retention-days: 14
          overwrite: true
