# For `promtool test rules`: each alert fires for the series that is in trouble, and not for its healthy twin.
rule_files: [../../config/helm/stowage/monitoring/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'stowage_leader{pod="a"}', values: 1x60 0x60}
      - {series: 'stowage_leader{pod="b"}', values: 0x120}
      - {series: 'stowage_reconcile_errors_total{controller="bad"}', values: 0+1x120}
      - {series: 'stowage_reconcile_errors_total{controller="good"}', values: 0x60 1x60}
      - {series: 'stowage_cache_stale{resource="bad"}', values: 0x60 1x60}
      - {series: 'stowage_cache_stale{resource="good"}', values: 0x115 1x5}
      - {series: 'stowage_failures_total{reason="bad"}', values: 0x30 1x30 2x60}
      - {series: 'stowage_failures_total{reason="good"}', values: 0x60 1x60}
      - {series: 'stowage_policy_nodes_desired{policy="bad"}', values: 3x120}
      - {series: 'stowage_policy_nodes_ready{policy="bad"}', values: 2x120}
      - {series: 'stowage_policy_nodes_desired{policy="good"}', values: 3x120}
      - {series: 'stowage_policy_nodes_ready{policy="good"}', values: 3x100 0x20}
      - {series: 'stowage_policy_stalled{policy="bad"}', values: 1x120}
      - {series: 'stowage_policy_stalled{policy="good"}', values: 0x120}
      - {series: 'stowage_policy_evictions{policy="bad"}', values: 0x60 3x60}
      - {series: 'stowage_policy_evictions{policy="good"}', values: 9x120}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - {value: 1, labels: '{alertname="StowageDown"}'}
          - {value: 1, labels: '{alertname="StowageReconcileErrors", controller="bad"}'}
          - {value: 1, labels: '{alertname="StowageCacheStale", resource="bad"}'}
          - {value: 1, labels: '{alertname="StowageJobsFailing", reason="bad"}'}
          - {value: 1, labels: '{alertname="StowagePolicyNotReady", policy="bad"}'}
          - {value: 1, labels: '{alertname="StowagePolicyStalled", policy="bad"}'}
          - {value: 1, labels: '{alertname="StowageImagesEvicted", policy="bad"}'}
