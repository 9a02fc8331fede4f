# Copy this to .github/workflows/numerics.yml, and set POLICY and MODEL.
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
  MODEL: models.py:build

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
          numerics lint "$MODEL" --policy "$POLICY" --dtype float16
          --backend inductor --backend onnxruntime --github --sarif numerics.sarif

      - name: Compare the compiled model with float64
        if: ${{ !cancelled() }}
        run: numerics compare "$MODEL" --policy "$POLICY" --backend inductor

      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('numerics.sarif') != '' }}
        with:
          sarif_file: numerics.sarif
          category: numerics
