name: Submission

# The base commit's code validates the submitted files, which are only read as data.
# There is no `paths` filter: it would leave this required check pending on other pull requests.
on:
  pull_request:
    # `edited` includes a change of the base branch.
    types: [opened, synchronize, reopened, edited]

permissions:
  contents: read

jobs:
  validate:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      # HEAD is the pull request's merge commit, and its first parent is the base commit.
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - name: Extract the submission and check out the base commit
        id: submission
        run: |
          changed_paths="$(git diff --name-only HEAD^1 HEAD -- leaderboard)"
          if [ -z "$changed_paths" ]; then
            echo "No changes in leaderboard/: nothing to validate."
            exit 0
          fi
          if ! git diff --name-only --exit-code HEAD^1 HEAD -- . ':!leaderboard'; then
            echo "::error::A pull request that changes leaderboard/ may change nothing else."
            exit 1
          fi
          if git ls-tree -r HEAD -- leaderboard | grep -v '^100'; then
            echo "::error::leaderboard/ may contain no symbolic link or submodule."
            exit 1
          fi
          git worktree add --quiet --detach "$RUNNER_TEMP/submitted" HEAD
          git checkout --quiet --detach HEAD^1
          echo "changed=true" >> "$GITHUB_OUTPUT"
      - if: steps.submission.outputs.changed
        uses: ./.github/actions/install
      - name: Validate the submission
        if: steps.submission.outputs.changed
        env:
          HEAD_REPOSITORY: ${{ github.event.pull_request.head.repo.full_name }}
        run: |
          arguments=(--check --results "$RUNNER_TEMP/submitted/leaderboard")
          # A maintenance branch, which takes write access to create, may do more than add records.
          if [[ "$HEAD_REPOSITORY" != "$GITHUB_REPOSITORY" || "$GITHUB_HEAD_REF" != maintenance/* ]]; then
            arguments+=(--against leaderboard)
          fi
          harness leaderboard "${arguments[@]}"
