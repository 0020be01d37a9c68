# A set of the tokenizer manager's replicas, with its autoscaler.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/server
  - ../../base/autoscaler
components:
  - ../cpu # or ../gpu
nameSuffix: -replica
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/component: replica
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --role=replica}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--ring-next=samebit-tokenizer-manager:31000"}
      # No Service leads to a replica, and it tells the manager itself that it is leaving.
      - {op: remove, path: /spec/template/spec/containers/0/lifecycle}
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - {op: replace, path: /spec/metrics/0/pods/metric/name, value: samebit_replica_waiting_choices}
      - {op: replace, path: /spec/metrics/1/pods/metric/name, value: samebit_replica_running_choices}
