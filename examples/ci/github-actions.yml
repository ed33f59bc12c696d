# For .github/workflows/, with gate.sh, sweep.toml and a baseline.json in bench/.
# The runner has benchfleet installed, and can reach the fleet's NATS server. Its credentials can run commands on every
# node, so never let a fork's pull request start this.
name: benchmarks
on:
  push:
    branches: [main]
  workflow_dispatch:

jobs:
  gate:
    runs-on: self-hosted
    env:
      BENCHFLEET_CREDS: /etc/benchfleet/operator.toml
    steps:
      - uses: actions/checkout@v4
      - run: bench/gate.sh bench/baseline.json bench/sweep.toml
      - if: always()
        run: '[ ! -e comparison.md ] || cat comparison.md >>"$GITHUB_STEP_SUMMARY"'
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: results.json
