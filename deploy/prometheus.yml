global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: freshrank
    authorization:
      credentials_file: /run/secrets/http_token
    # Compose's DNS has a record for each container of a service, so scaled workers are found.
    dns_sd_configs:
      - names: [trainer, worker]
        type: A
        port: 8080
        refresh_interval: 10s
    relabel_configs:
      - source_labels: [__meta_dns_name]
        target_label: role
