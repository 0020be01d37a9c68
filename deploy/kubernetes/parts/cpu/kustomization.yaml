apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/nodeSelector, value: {kubernetes.io/arch: amd64}}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cpu}
      # A few cores gain nothing from a larger batch, and the autoscaler sees only what queues.
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-running-requests=64}
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - {op: replace, path: /spec/metrics/1/pods/target/averageValue, value: 48}
