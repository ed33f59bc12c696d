# Scrape every controller, standbys too. Each needs --metrics-port 9470, and from another host --metrics-address.
global:
  scrape_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: benchfleet
    static_configs:
      - targets: ["127.0.0.1:9470"]
