apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../parts/replica
nameSuffix: -prefill
labels:
  - includeSelectors: true
    pairs:
      samebit-mode: prefill
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --disaggregation-mode=prefill}
  # Decode stands in while it is away. Decode keeps two, since a rollout takes one pod of each set at the same time.
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - {op: replace, path: /spec/minReplicas, value: 1}
