name: nightly
wrapper: [podman, exec, "${backend_box}"]
timeout: 1h30m
queue_timeout: 600
cooldown: 5s
repeat: 2
path: [~/bench/bin]
env: { PYTHON: 3.10, CACHE: ~/cache, NOTE: café }
secrets: [HF_TOKEN]
files: [bench.py, prompts/]
artifacts: ["out/*.json"]
matrix:
  python: [3.9, 3.10]
  fa: [0, 1]
  backend:
    - { name: rocm, box: amd, args: [] }
    - { name: vulkan, box: vk, args: [-ub, 512] }
  exclude:
    - { backend: vulkan, fa: 0 }
  set:
    - where: { backend: rocm, python: 3.10 }
      backend_box: amd-new
resources:
  gpus: { min: 2, prefer: 4 }
  vram: 40 GiB
  on: ["gpu-*"]
  link: nvlink
  same_node: [backend]
  exclusive: true
steps:
  - name: old
    command: |
      ./old --fa "$fa"
      echo done
    when: { backend: rocm }
  - name: new
    command: [./new, --python, "${python}", "${backend_args}"]
checks:
  - { metric: sum, step: new, against: old, rel: 1e-6 }
metrics:
  sum:
    pattern: 'sum = ([\d.]+)'
    better: higher
