# Makes the base's server the tokenizer manager of replicas.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../ring
patches:
  # One budget for all the replicas, prefill and decode alike, since a trainer's updates last only while one of them does.
  - target: {kind: PodDisruptionBudget}
    patch: |
      - {op: replace, path: /spec/selector/matchLabels/app.kubernetes.io~1component, value: replica}
      # None is ready while the manager is away, and they must not all be evicted then.
      - {op: replace, path: /spec/unhealthyPodEvictionPolicy, value: IfHealthyBudget}
