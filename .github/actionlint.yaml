self-hosted-runner:
  labels: [8-gpu]
