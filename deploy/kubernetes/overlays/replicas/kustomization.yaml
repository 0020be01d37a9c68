# One tokenizer manager, and replicas that take over each other's work.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebit
resources:
  - ../../base
  - ../../parts/replica
components:
  - ../../parts/manager
