# These watch tillerman from outside, so they also fire when it cannot alert by itself.
# They expect the jobs of scrape.yml. `tillerman runbook ENTRY` prints a rule's runbook entry.
groups:
  - name: tillerman
    rules:
      - alert: TillermanControllerDown
        expr: max(up{job="tillerman-controller"}) == 0 or absent(up{job="tillerman-controller"})
        for: 1m
        labels:
          severity: page
        annotations:
          summary: "No controller answers, so nothing fails over"
          runbook: controller_unreachable
      - alert: TillermanStoreUnavailable
        expr: max(tillerman_store_up) == 0
        for: 1m
        labels:
          severity: page
        annotations:
          summary: "No controller can use the store, so nothing fails over"
          runbook: store_unavailable
      - alert: TillermanNoWriter
        expr: tillerman_cluster_writable == 0
        for: 30s
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.cluster }} has no writable primary"
          runbook: no_writer
      - alert: TillermanNoProxy
        expr: max by (cluster) (tillerman_host_proxy_up) == 0 and on (cluster) min by (cluster) (tillerman_host_connected) == 1
        for: 30s
        labels:
          severity: page
        annotations:
          summary: "No proxy of {{ $labels.cluster }} answers"
          runbook: no_proxy
      - alert: TillermanAddressUnheld
        expr: sum by (address) (tillerman_agent_holds_address) == 0 unless on () (up{job="tillerman-agent"} == 0)
        for: 30s
        labels:
          severity: page
        annotations:
          summary: "No host holds {{ $labels.address }}"
          runbook: address_unheld
      - alert: TillermanAddressHeldTwice
        expr: sum by (address) (tillerman_agent_holds_address) > 1
        for: 30s
        labels:
          severity: page
        annotations:
          summary: "Several hosts hold {{ $labels.address }}"
          runbook: address_held_twice
      - alert: TillermanFailover
        expr: increase(tillerman_operations_total{kind="failover", state="succeeded"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cluster }} has failed over"
          runbook: failover
      - alert: TillermanNotReady
        expr: tillerman_cluster_failover_ready == 0 and on (cluster) tillerman_cluster_info{mode="auto"} unless on (cluster) tillerman_cluster_silenced == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cluster }} could not fail over now"
          runbook: not_ready
      - alert: TillermanServerDown
        expr: tillerman_server_up == 0 unless tillerman_server_away == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.server }} of {{ $labels.cluster }} is unreachable"
          runbook: server_unreachable
      - alert: TillermanQuarantined
        expr: tillerman_server_quarantined == 1 unless tillerman_server_away == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.server }} of {{ $labels.cluster }} is quarantined"
          runbook: quarantined
      - alert: TillermanReplicaLagging
        expr: tillerman_server_lag_seconds > 60 unless tillerman_server_away == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.server }} of {{ $labels.cluster }} is over a minute behind"
          runbook: replica_lagging
      - alert: TillermanAgentDown
        expr: up{job="tillerman-agent"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer"
          runbook: agent_silent
      - alert: TillermanAgentCutOff
        expr: tillerman_agent_linked == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} reaches no controller"
          runbook: controller_unreachable
      - alert: TillermanProxyDown
        expr: tillerman_agent_proxy_up == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The proxy on {{ $labels.host }} does not answer"
          runbook: proxy_down
      - alert: TillermanAlertsUndelivered
        expr: tillerman_alerts_waiting > 0 or increase(tillerman_alerts_dropped_total[1h]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Alerts do not reach {{ $labels.target }}"
          runbook: alerts_undelivered
