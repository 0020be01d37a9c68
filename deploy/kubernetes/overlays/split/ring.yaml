# No role is ready until the ring is whole, so these must lead to pods that are not ready.
apiVersion: v1
kind: Service
metadata:
  name: samebit-scheduler
spec:
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: samebit
    app.kubernetes.io/component: scheduler
  ports:
    - {name: ring, port: 31000, targetPort: ring}
---
apiVersion: v1
kind: Service
metadata:
  name: samebit-detokenizer
spec:
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: samebit
    app.kubernetes.io/component: detokenizer
  ports:
    - {name: ring, port: 31000, targetPort: ring}
