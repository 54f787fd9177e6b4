name: Publish a run's reports
description: The Markdown as the job's summary, the JUnit results beside it, and all three formats as an artifact

inputs:
  folder:
    description: A run folder, or that of `repro all`
    required: true

runs:
  using: composite
  steps:
    - shell: bash
      env:
        FOLDER: ${{ inputs.folder }}
      run: cat "$FOLDER/report.md" >> "$GITHUB_STEP_SUMMARY"
    - uses: mikepenz/action-junit-report@v5
      with:
        report_paths: ${{ inputs.folder }}/junit.xml
        annotate_only: true # It then needs no right to write.
        fail_on_failure: false # A bug that reproduces has violated findings. The run's exit code decides the job.
        detailed_summary: true
        include_passed: true
    - uses: actions/upload-artifact@v4
      with:
        name: reports
        path: |
          ${{ inputs.folder }}/**/*.html
          ${{ inputs.folder }}/**/report.md
          ${{ inputs.folder }}/**/junit.xml
