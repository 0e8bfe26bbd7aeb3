# Compares a pull request with its base. <= names.comment =>.yml posts the result.
name: <= names.pr =>

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: <= names.pr =>-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  # This job runs the pull request's code, so it has no secret and can write nothing.
  compare:
    # The variable OPBENCH_RUNNER names a runner's label, such as gpu. Forks get any runner labelled <= runner =>.
    runs-on: ${{ github.event.pull_request.head.repo.full_name == github.repository && vars.OPBENCH_RUNNER || '<= runner =>' }}
    timeout-minutes: 90
    outputs:
      will-be-posted: ${{ steps.default-branch.outputs.posts }}
    steps:
      # GitHub's merge of the branch into its base, which has these files even if the branch is older.
      - uses: actions/checkout@<= checkout =>
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false

      - name: See whether the default branch posts the comment
        id: default-branch
        env:
          BRANCH: ${{ github.event.repository.default_branch }}
        run: |
          if git grep --quiet --fixed-strings 'workflows: [<= names.pr =>]' "origin/$BRANCH" -- .github/workflows ':!*/<= names.pr =>.yml'; then
            echo "posts=true" >> "$GITHUB_OUTPUT"
          fi

      - uses: actions/setup-python@<= setup_python =>
        continue-on-error: true # it has no build for some self-hosted systems, whose own python3 then serves
        with:
          python-version: "<= python =>"

      - name: Install
        run: |
          python3 .github/opbench/install.py "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      # The merge's first parent is the base. With exec, a cancellation reaches opbench, which seals what it has.
      - name: Compare with the base
        run: |
          options=(--base "$(git rev-parse HEAD^1)" --results "$RUNNER_TEMP/results")
          if [ -f setup.py ] && [ -n "$(git ls-files --others -- '*.so')" ]; then
            options+=(--build "python setup.py build_ext --inplace")
          fi
          exec opbench pr params/pr.yaml "${options[@]}"

      - uses: actions/upload-artifact@<= upload =>
        if: always()
        with:
          name: opbench-pr
          path: ${{ runner.temp }}/results/latest/
#% if not is_server
          overwrite: true
#% endif
          retention-days: 14

  # GitHub runs <= names.comment =>.yml only from the default branch. Until it is there, this job posts for
  # branches of this repository, whose authors can write to it anyway. After that you can delete the job.
  first-comment:
    needs: compare
    if: always() && needs.compare.outputs.will-be-posted != 'true' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: <= runner =>
    timeout-minutes: 20
    permissions:
      contents: write # for the branch that holds the plots
      pull-requests: write
    steps:
      - uses: actions/checkout@<= checkout =>
        with:
          persist-credentials: false

      - uses: actions/setup-python@<= setup_python =>
        continue-on-error: true
        with:
          python-version: "<= python =>"

      # Only the opbench that is pinned here: no other file of the pull request can choose what runs.
      - name: Install
        env:
          PINNED: <= pinned | tojson =>
        run: |
          printf '%s\n' "$PINNED" > "$RUNNER_TEMP/opbench.txt"
          python3 -I -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-deps -r "$RUNNER_TEMP/opbench.txt"

      - uses: actions/download-artifact@<= download =>
        continue-on-error: true # a job that died left none
        with:
          name: opbench-pr
          path: ${{ runner.temp }}/run

      - name: Create or update the comment
        env:
          GITHUB_TOKEN: ${{ github.token }}
          RESULT: ${{ needs.compare.result }}
        run: |
          "$RUNNER_TEMP/venv/bin/opbench" post "$RUNNER_TEMP/run" --job-result "$RESULT"
