# One ring, with each role in a pod of its own. The base's server becomes the tokenizer manager.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebit
resources:
  - ../../base
  - scheduler
  - detokenizer
  - ring.yaml
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/replicas, value: 1}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--ring-listen=[::]:31000"}
      - {op: add, path: /spec/template/spec/containers/0/ports/-, value: {name: ring, containerPort: 31000}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: SAMEBIT_RING_SECRET, valueFrom: {secretKeyRef: {name: samebit, key: ring-secret}}}
  - target: {kind: StatefulSet, labelSelector: "!app.kubernetes.io/component"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --role=tokenizer-manager}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--ring-next=samebit-scheduler:31000"}
      # /health waits for the other roles, and starting this one again would not bring them.
      - {op: replace, path: /spec/template/spec/containers/0/startupProbe/httpGet/path, value: /live}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: 2, memory: 4Gi}, limits: {memory: 4Gi}}
  # A ring has just one of each role.
  - patch: |
      {$patch: delete, apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: samebit}}
  - patch: |
      {$patch: delete, apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: samebit}}
