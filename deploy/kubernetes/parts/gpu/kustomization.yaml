# One GPU for each replica. For more, raise nvidia.com/gpu and --tp-size together.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - {name: samebit, newTag: cuda}
patches:
  - path: gpu.yaml
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tp-size=1}
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 100Gi}
