# A whole configuration for one relay. To add the relay to yours, take the job and the rule file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard find relays by this job's name.
  - job_name: relay
    static_configs:
      # One target for each relay, at its `listen` address.
      - targets: ["127.0.0.1:8322"]
