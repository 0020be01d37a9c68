apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../parts/replica
nameSuffix: -decode
labels:
  - includeSelectors: true
    pairs:
      samebit-mode: decode
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --disaggregation-mode=decode}
