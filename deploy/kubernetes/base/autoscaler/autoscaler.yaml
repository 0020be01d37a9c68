# Its metrics come from prometheus-adapter, with the rules in deploy/monitoring/adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: samebit
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: samebit}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: samebit_requests_waiting}
        target: {type: AverageValue, averageValue: 8}
    # The queue is empty whenever there are enough replicas. By that alone, busy ones would be taken away.
    - type: Pods
      pods:
        metric: {name: samebit_requests_running}
        target: {type: AverageValue, averageValue: 192} # three quarters of --max-running-requests
  behavior:
    scaleUp: # a replica takes minutes to help, and a burst of rollouts may be over by then
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 180}
