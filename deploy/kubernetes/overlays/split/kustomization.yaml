# One ring, with each role in a pod of its own. The base's server becomes the tokenizer manager.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebit
resources:
  - ../../base
  - scheduler
  - detokenizer
  - ring.yaml
components:
  - ../../parts/ring
patches:
  - target: {kind: StatefulSet, labelSelector: "!app.kubernetes.io/component"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--ring-next=samebit-scheduler:31000"}
  # A ring has just one of each role.
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/replicas, value: 1}
  - patch: |
      {$patch: delete, apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: samebit}}
