self-hosted-runner:
  labels: [gpu, ascend]
