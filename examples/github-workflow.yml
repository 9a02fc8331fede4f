# Copy this to .github/workflows/numerics.yml, and set the variables under env to what you ship.
name: numerics

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
  push:
    branches: [main]

permissions:
  contents: read

env:
  POLICY: numerics.toml
  MODEL: model.py:make
  SAMPLES: model.py:samples
  DTYPE: float16
  # cpu is eager PyTorch. A backend that runs float16 wider, as inductor does, is inconclusive where
  # float16 would overflow: the job fails, with no culprit.
  BACKEND: cpu

jobs:
  precision:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      security-events: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the project, with torch-numerics[cpu-backends] among its requirements
        run: pip install --requirement requirements.txt

      - name: Check the policy
        run: numerics policy check "$POLICY"

      # The whole base commit is checked out, since a policy may extend other files.
      - name: Refuse a looser policy, unless the pull request has the label loosen-policy
        if: github.event_name == 'pull_request' && !contains(github.event.pull_request.labels.*.name, 'loosen-policy')
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          git fetch --depth 1 origin "$BASE"
          git worktree add --detach "$RUNNER_TEMP/base" "$BASE"
          before="$RUNNER_TEMP/base/$POLICY"
          test -f "$before" || before=default
          numerics policy diff "$before" "$POLICY" --fail-on-loosening

      - name: Lint the model and its lowerings
        run: >-
          numerics lint "$MODEL" --policy "$POLICY" --dtype "$DTYPE"
          --backend "$BACKEND" --github --sarif numerics.sarif

      # Where it fails, the step summary has the culprit and a fix, and the culprit's line is annotated.
      - name: Hold what ships against float64, on the samples and on calls that try to break it
        if: ${{ !cancelled() }}
        run: >-
          numerics diagnose "$MODEL" --policy "$POLICY" --dtype "$DTYPE" --backend "$BACKEND"
          --samples "$SAMPLES" --explore 100 --search-time 600 --found found --json numerics.json

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: numerics
          path: |
            numerics.json
            found

      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('numerics.sarif') != '' }}
        with:
          sarif_file: numerics.sarif
          category: numerics
