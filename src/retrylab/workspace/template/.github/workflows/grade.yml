name: Grade

on:
  push:
  workflow_dispatch:

env:
  # The lessons to grade, such as "04", "01-09" or "01-09,11". Empty for EXERCISES alone.
  LESSONS: "01-09"
  # An instructor's checks files, such as "exercises/seats_checks.py", a line each. They are
  # graded as well as LESSONS.
  EXERCISES: ""
  # Every exercise that passes earns its points. The job fails below this percentage.
  MIN_SCORE: "0"
  # Lessons 14 and 15 need "[frameworks]".
  EXTRAS: ""

permissions:
  contents: read

jobs:
  grade:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version-file: .github/retrylab/.python-version
          cache: pip
          cache-dependency-path: .github/retrylab/constraints.txt

      - name: Install the same retrylab as on your machine
        shell: bash
        run: |
          wheels=(.github/retrylab/retrylab-*.whl)
          python -m pip install --constraint .github/retrylab/constraints.txt "${wheels[0]}$EXTRAS"

      - name: Grade
        shell: bash
        run: |
          options=()
          [ -z "$LESSONS" ] || options+=(--lesson "$LESSONS")
          while read -r file; do
            [ -z "$file" ] || options+=(--exercises "$file" --lesson "$file")
          done <<< "$EXERCISES"
          # An instructor's notebook may lie anywhere in the repository.
          work=exercises
          [ -z "$EXERCISES" ] || work=.
          retrylab grade "$work" "${options[@]}" --min-score "$MIN_SCORE" \
            --html report/report.html --json report/report.json --junit report/junit.xml

      - name: Upload the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: report
          path: report/
