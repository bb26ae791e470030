rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: a server that is down alerts unless it is in maintenance, and a failover alerts
    interval: 1m
    input_series:
      - {series: 'up{job="tillerman-controller"}', values: 1+0x9}
      - {series: 'tillerman_server_up{cluster="shop", server="db1"}', values: 0+0x9}
      - {series: 'tillerman_server_up{cluster="shop", server="db3"}', values: 0+0x9}
      - {series: 'tillerman_server_away{cluster="shop", server="db3"}', values: 1+0x9}
      - {series: 'tillerman_operations_total{cluster="shop", kind="failover", state="succeeded"}', values: 0+0x1 1+0x8}
    promql_expr_test:
      - expr: count by (alertname, server) (ALERTS{alertstate="firing", server!=""})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="TillermanServerDown", server="db1"}', value: 1}
    alert_rule_test:
      - alertname: TillermanFailover
        eval_time: 5m
        exp_alerts:
          - exp_labels: {cluster: shop, kind: failover, state: succeeded, severity: warning}
            exp_annotations: {summary: shop has failed over, runbook: failover}
  - name: with no controller that pages, and an address whose holder may be a silent host does not
    interval: 1m
    input_series:
      - {series: 'up{job="tillerman-agent", instance="a"}', values: 0+0x9}
      - {series: 'tillerman_agent_holds_address{address="192.0.2.9", host="b"}', values: 0+0x9}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing", severity="page"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="TillermanControllerDown"}', value: 1}
