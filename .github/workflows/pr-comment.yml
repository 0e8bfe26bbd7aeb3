# Posts what pr.yml measured. It runs the default branch's code alone, and reads the run folder as data.
name: pr-comment

on:
  workflow_run:
    workflows: [pr]
    types: [completed]

permissions:
  actions: read
  contents: write # for the branch that holds the plots
  pull-requests: write

# By commit, so that the job for an overtaken push cannot displace the newest from the queue.
concurrency:
  group: pr-comment-${{ github.event.workflow_run.head_repository.full_name }}-${{ github.event.workflow_run.head_sha }}

jobs:
  post:
    if: github.event.workflow_run.event == 'pull_request' && !contains(fromJSON('["skipped", "action_required"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"

      # Outside the checkout, where it cannot replace any code.
      - uses: actions/download-artifact@v8
        continue-on-error: true # a job that died left none
        with:
          name: opbench-pr
          path: ${{ runner.temp }}/run
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}

      - name: Create or update the comment
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PYTHONPATH: lib
          RESULT: ${{ github.event.workflow_run.conclusion }}
        run: python3 -m opbench post "$RUNNER_TEMP/run" --job-result "$RESULT"
