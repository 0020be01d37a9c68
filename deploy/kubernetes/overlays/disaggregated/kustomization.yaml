# One tokenizer manager, with a set of replicas for prefill and another for decode.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebit
resources:
  - ../../base
  - prefill
  - decode
components:
  - ../../parts/manager
