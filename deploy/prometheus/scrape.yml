# For prometheus.yml.
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: tillerman-controller
    scheme: https
    tls_config:
      # A copy of the controller's.
      ca_file: /etc/prometheus/tillerman-ca.pem
    authorization:
      # It holds a token of role viewer.
      credentials_file: /etc/prometheus/tillerman-token
    static_configs:
      - targets: ["192.0.2.5:7480"]
  # Each agent needs a [checks] table, with a listen address that Prometheus reaches.
  - job_name: tillerman-agent
    static_configs:
      - targets: ["192.0.2.21:7481", "192.0.2.22:7481"]
