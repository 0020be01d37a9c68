apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: samebit
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: samebit
          resources: # a weight update is checked in host memory, so that has to hold the model
            requests: {memory: 48Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm # for NCCL, which needs more than a container's usual 64 MB
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
