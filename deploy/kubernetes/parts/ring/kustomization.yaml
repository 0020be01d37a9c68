# Links all the pods, and makes the base's server their tokenizer manager. Only the base's objects have no label.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network.yaml
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--ring-listen=[::]:31000"}
      - {op: add, path: /spec/template/spec/containers/0/ports/-, value: {name: ring, containerPort: 31000}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: SAMEBIT_RING_SECRET, valueFrom: {secretKeyRef: {name: samebit, key: ring-secret}}}
  - target: {kind: StatefulSet, labelSelector: "!app.kubernetes.io/component"}
    patch: |
      - {op: add, path: /spec/replicas, value: 1}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --role=tokenizer-manager}
      # /health waits for the other roles, and starting this one again would not bring them.
      - {op: replace, path: /spec/template/spec/containers/0/startupProbe/httpGet/path, value: /live}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: 2, memory: 4Gi}, limits: {memory: 4Gi}}
  # There is just one tokenizer manager.
  - target: {kind: HorizontalPodAutoscaler, labelSelector: "!app.kubernetes.io/component"}
    patch: |
      {$patch: delete, apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: samebit}}
