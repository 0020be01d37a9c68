# By itself, so that overlays can use it for each role.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - stateful-set.yaml
