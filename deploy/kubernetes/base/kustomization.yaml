# Replicas of the whole server behind one Service. Apply an overlay, which says what they run on.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: samebit
resources:
  - namespace.yaml
  - server
  - service.yaml
  - network-policy.yaml
  - disruption-budget.yaml
  - autoscaler
configMapGenerator:
  - name: samebit
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
