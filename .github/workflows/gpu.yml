# Never run yet: it needs a self-hosted runner with eight GPUs, Docker and the NVIDIA Container Toolkit.
name: Full-scale run

on:
  workflow_dispatch:
    inputs:
      case:
        description: A shipped case's name, or a file in the repository
        default: thunder-866
        required: true
      repository:
        description: Where to push the image, as REGISTRY/NAME
        required: true
      site:
        description: A site file
        default: sites/gpu-box.yaml
        required: true

permissions:
  contents: read

concurrency: eight-gpus

jobs:
  run:
    runs-on: [self-hosted, linux, 8-gpu]
    timeout-minutes: 180
    env: # Inputs reach the commands as variables, and so stay text.
      CASE: ${{ inputs.case }}
      SITE: ${{ inputs.site }}
      SCALE: full
      REPOSITORY: ${{ inputs.repository }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: docker/login-action@v3
        if: vars.REGISTRY != ''
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: make setup
      - name: Build and push the case's image
        id: image
        run: |
          reference=$(.venv/bin/nox -s build -- --push "$REPOSITORY")
          echo "reference=$reference" >> "$GITHUB_OUTPUT"
      - name: Run it
        env:
          IMAGE: ${{ steps.image.outputs.reference }}
        run: .venv/bin/nox -s run -- --image "$IMAGE" --out runs/full
      - uses: ./.github/actions/publish
        if: always() && hashFiles('runs/full/report.md') != ''
        with:
          folder: runs/full
      - name: Pack the run
        if: always() && hashFiles('runs/full/run.json') != ''
        run: .venv/bin/repro bundle runs/full --out runs/full.tar.gz
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: bundle
          path: runs/full.tar.gz
