# By itself, so that each set of a manager's replicas can have one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - autoscaler.yaml
