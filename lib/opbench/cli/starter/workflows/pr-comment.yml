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

concurrency:
  group: pr-comment-${{ github.event.workflow_run.head_repository.full_name }}-${{ github.event.workflow_run.head_branch }}

jobs:
  post:
    if: github.event.workflow_run.event == 'pull_request' && contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      # Outside the checkout, where it cannot replace any code.
      - uses: actions/download-artifact@v4
        with:
          name: opbench-pr
          path: ${{ runner.temp }}/run
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}

      # Posting needs only the standard library.
      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-deps -r .github/opbench.txt

      - name: Create or update the comment
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: |
          "$RUNNER_TEMP/venv/bin/opbench" post "$RUNNER_TEMP/run"
