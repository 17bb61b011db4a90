name: Leaderboard

on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      reproduce:
        description: File names of records to run again, separated by spaces. All must name the same sources.
        required: false

permissions:
  contents: read

# A group keeps only its newest pending run, so a request to reproduce has a group of its own.
concurrency: leaderboard-${{ inputs.reproduce && github.run_id || 'render' }}

jobs:
  # This job runs a third party's code. It has no write token, secret or cache, and only its artifact is used.
  reproduce:
    if: inputs.reproduce
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - name: Install the records' sources and repeat the runs
        env:
          RECORDS: ${{ inputs.reproduce }}
        run: |
          read -ra names <<< "$RECORDS"
          paths=("${names[@]/#/leaderboard/results/}")
          harness rerun --requirements "${paths[@]}" > "$RUNNER_TEMP/requirements.txt"
          if [ -s "$RUNNER_TEMP/requirements.txt" ]; then
            pip install --requirement "$RUNNER_TEMP/requirements.txt"
          fi
          # A rerun with another score is kept: the pages report it as not reproduced.
          harness rerun --tolerance inf --results "$RUNNER_TEMP/reruns" "${paths[@]}"
      - uses: actions/upload-artifact@v7
        with:
          name: reruns
          path: ${{ runner.temp }}/reruns/*.json
          if-no-files-found: error

  # This job installs no plugin, and reads the artifact as data, outside the checkout.
  verify:
    needs: reproduce
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
    outputs:
      artifact: ${{ steps.upload.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - uses: actions/download-artifact@v8
        with:
          name: reruns
          path: ${{ runner.temp }}/reruns
      - name: Validate the reruns
        env:
          RECORDS: ${{ inputs.reproduce }}
        run: |
          read -ra names <<< "$RECORDS"
          harness leaderboard --add-reruns "$RUNNER_TEMP/reruns" "${names[@]/#/leaderboard/results/}"
      - id: upload
        uses: actions/upload-artifact@v7
        with:
          name: verified
          path: leaderboard/reproduced/*.json
          if-no-files-found: error

  render:
    needs: [reproduce, verify]
    if: ${{ !failure() && !cancelled() && github.ref == 'refs/heads/main' }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
        with:
          ref: main
      - uses: ./.github/actions/install
      - if: inputs.reproduce
        uses: actions/download-artifact@v8
        with:
          # By ID, because the reproduce job could upload an artifact under any name.
          artifact-ids: ${{ needs.verify.outputs.artifact }}
          path: leaderboard/reproduced
      - name: Render the pages
        run: |
          harness leaderboard --check
          harness leaderboard
      - name: Push to main, or open a pull request if main is protected
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          base_commit="$(git rev-parse HEAD)"

          commit_changes() {
            if [ -n "$(git status --porcelain -- "$1")" ]; then
              git add -- "$1"
              git commit --quiet --message "$2"
            fi
          }
          commit_changes leaderboard/reproduced "Add reproduced records"
          records_commit="$(git rev-parse HEAD)"
          commit_changes leaderboard "Render the leaderboard"
          if [ "$(git rev-parse HEAD)" = "$base_commit" ] || git push origin HEAD:main; then
            exit 0
          fi

          if [ "$records_commit" != "$base_commit" ]; then
            # A separate branch without the pages: the next render neither overwrites it nor conflicts with it.
            git reset --quiet --hard "$records_commit"
            branch="maintenance/reproduce-$GITHUB_RUN_ID"
          else
            git fetch --quiet origin main
            if [ "$(git rev-parse FETCH_HEAD)" != "$base_commit" ]; then
              echo "main has a newer commit, whose workflow run renders the pages."
              exit 0
            fi
            branch="maintenance/render"
          fi
          git push --force origin "HEAD:refs/heads/$branch"
          # --head also matches a fork's branch of the same name.
          open_count="$(gh pr list --base main --head "$branch" --json isCrossRepository \
            --jq 'map(select(.isCrossRepository | not)) | length')"
          if [ "$open_count" = 0 ]; then
            gh pr create --base main --head "$branch" --title "$(git log -1 --format=%s)" \
              --body "main rejected the Leaderboard workflow's push. Approve the workflow runs, then merge."
          fi
