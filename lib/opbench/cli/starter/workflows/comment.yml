# Posts what <= names.pr =>.yml measured. It runs the default branch's code alone, and reads the run as data.
name: <= names.comment =>

on:
  workflow_run:
    workflows: [<= names.pr =>]
    types: [completed]

permissions:
  actions: read
  contents: write # for the branch that holds the plots
  pull-requests: write

# By commit, so that the job for an overtaken push cannot displace the newest from the queue.
concurrency:
  group: <= names.comment =>-${{ github.event.workflow_run.head_repository.full_name }}-${{ github.event.workflow_run.head_sha }}

jobs:
  post:
    if: github.event.workflow_run.event == 'pull_request' && !contains(fromJSON('["skipped", "action_required"]'), github.event.workflow_run.conclusion)
#% if is_server
    # This job holds a token. Name a runner on which no pull request's code can have left anything behind.
#% endif
    runs-on: <= runner =>
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@<= checkout =>
        with:
          persist-credentials: false

      - uses: actions/setup-python@<= setup_python =>
        continue-on-error: true # it has no build for some self-hosted systems, whose own python3 then serves
        with:
          python-version: "<= python =>"

      # Posting needs only the standard library.
      - name: Install
        run: |
          python3 -I -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-deps -r .github/opbench.txt

      # Outside the checkout, where it cannot replace any code.
#% if is_server
      # A server's download-artifact cannot reach another run. curl keeps the token from other hosts.
      - name: Download the run
        continue-on-error: true # a job that died left none
        env:
          GITHUB_TOKEN: ${{ github.token }}
          RUN: ${{ github.event.workflow_run.id }}
        run: |
          get() {
            curl --fail --silent --show-error --location --retry 3 --header @- --output "$RUNNER_TEMP/$2" \
              "$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/actions/$1" <<< "Authorization: Bearer $GITHUB_TOKEN"
          }
          get "runs/$RUN/artifacts?name=opbench-pr" artifacts.json
          id=$(python3 -I -c 'import json, sys; print(max(a["id"] for a in json.load(sys.stdin)["artifacts"]))' < "$RUNNER_TEMP/artifacts.json")
          get "artifacts/$id/zip" run.zip
          python3 -I -m zipfile --extract "$RUNNER_TEMP/run.zip" "$RUNNER_TEMP/run"

#% else
      - uses: actions/download-artifact@<= download =>
        continue-on-error: true # a job that died left none
        with:
          name: opbench-pr
          path: ${{ runner.temp }}/run
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}

#% endif
      - name: Create or update the comment
        env:
          GITHUB_TOKEN: ${{ github.token }}
          RESULT: ${{ github.event.workflow_run.conclusion }}
        run: |
          "$RUNNER_TEMP/venv/bin/opbench" post "$RUNNER_TEMP/run" --job-result "$RESULT"
