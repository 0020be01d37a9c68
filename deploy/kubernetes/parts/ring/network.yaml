# The tokenizer manager is not ready until the other roles have found it, so this must lead to a pod that is not ready.
apiVersion: v1
kind: Service
metadata:
  name: samebit-tokenizer-manager
spec:
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: samebit
    app.kubernetes.io/component: server
  ports:
    - {name: ring, port: 31000, targetPort: ring}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: samebit-ring
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: samebit
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: samebit
      ports:
        - port: ring
