groups:
  - name: stowage
    rules:
      - alert: StowageDown
        expr: absent(stowage_leader == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No Stowage manager is leading
          description: Startup taints stay on new nodes, and Kueue workloads wait for their check.
      - alert: StowageReconcileErrors
        expr: sum by (controller) (increase(stowage_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.controller }} controller keeps failing
          description: The manager's log has the cause.
      - alert: StowageCacheStale
        expr: max by (resource) (stowage_cache_stale) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Stowage cannot read {{ $labels.resource }}
          description: No image is removed, and Kueue workloads wait for the check's timeout. Run kubectl describe admissionchecks.
      - alert: StowageJobsFailing
        expr: sum by (reason) (increase(stowage_failures_total[3h])) >= 2
        labels: {severity: warning}
        annotations:
          summary: ImageJobs keep failing on nodes with {{ $labels.reason }}
          description: Run kubectl get imagejobs -o wide.
      - alert: StowagePolicyNotReady
        expr: max by (policy) (stowage_policy_nodes_desired - stowage_policy_nodes_ready) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Nodes lack the images of NodeImagePolicy {{ $labels.policy }}
          description: Run kubectl describe nodeimagepolicy {{ $labels.policy }}.
      - alert: StowagePolicyStalled
        expr: max by (policy) (stowage_policy_stalled) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: NodeImagePolicy {{ $labels.policy }} cannot work until someone acts
          description: Run kubectl describe nodeimagepolicy {{ $labels.policy }}.
      - alert: StowageImagesEvicted
        expr: max by (policy) (stowage_policy_evictions - min_over_time(stowage_policy_evictions[6h])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Nodes keep losing the images of NodeImagePolicy {{ $labels.policy }}
          description: The kubelet removes unused images from a full disk. Pull less, clean sooner, or use larger disks.
