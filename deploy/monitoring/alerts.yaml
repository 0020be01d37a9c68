groups:
  - name: samebit
    rules:
      - alert: SamebitNotServing
        expr: absent(samebit:ready{job="samebit"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready. The body of a pod's /ready says why.

      - alert: SamebitReplicaNotReady
        expr: up{job="samebit"} unless on (namespace, pod) samebit:ready == 1
        for: 30m # as long as the startup probe allows
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} is down, still loading, or has lost a role."

      - alert: SamebitReplicasDiffer
        expr: >-
          count by (namespace, model_name) (
            count by (namespace, model_name, arithmetic, device, dtype, config_digest) (samebit:arithmetic_info)
          ) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replicas differ in arithmetic, device, dtype or config, so a request's bits depend on which one answers.

      - alert: SamebitInternalErrors
        expr: increase(samebit:request_errors_total{cause="internal"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.pod }} ended with a 500: NaN logits, or a fault that is in its log."

      - alert: SamebitTurningRequestsAway
        expr: rate(samebit:request_errors_total{cause=~"overloaded|unavailable"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} keeps answering that it is {{ $labels.cause }}."

      - alert: SamebitQueueIsSlow
        expr: >-
          histogram_quantile(0.95, sum by (namespace, le) (rate(vllm:request_queue_time_seconds_bucket{job="samebit"}[5m])))
          > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prompts wait for over a minute before they run. Add replicas.

      - alert: SamebitPoolIsTooSmall
        expr: rate(vllm:num_preemptions_total{job="samebit"}[5m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} keeps computing preempted choices again. That costs time, and changes no bit."

      - alert: SamebitLeftPaused
        expr: samebit:paused == 1 and on (namespace, pod) vllm:num_requests_waiting > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} is paused while requests wait. Its trainer may have gone."

      # The rest are for a tokenizer manager with replicas. Other servers lack their series.
      - alert: SamebitOneReplicaLeft
        expr: sum by (namespace, pod) (samebit:replicas{phase="serving"}) == 1
        for: 30m # as long as the startup probe allows
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has one replica. If that goes, so do its requests and a trainer's updates."

      - alert: SamebitSideIsMissing
        expr: count by (namespace, pod) (samebit:replicas{phase="serving", mode=~"prefill|decode"} > 0) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} lacks replicas for prefill or for decode, so the other side does both."

      - alert: SamebitReplicaCannotJoin
        expr: samebit:replica_serving == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} is connected, but gets no work. It may lack the others' weights."

      - alert: SamebitReplicasKeepDying
        expr: increase(samebit:replica_losses_total[30m]) > 2.5 # three, whatever increase() adds by extrapolating
        labels: {severity: warning}
        annotations:
          summary: "Replicas of {{ $labels.pod }} keep dying or being cut off. Their work is computed again elsewhere."

      - alert: SamebitRequestsKillReplicas
        expr: increase(samebit:crashing_requests_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} failed a request that was on two replicas as they died."

      - alert: SamebitTransfersFail
        expr: rate(samebit:transfer_failures_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replicas of {{ $labels.pod }} fail to fetch KV pages, so they compute prompts again. That changes no bit."
