# vLLM with nanprobe. Each replica gets a volume that outlives its pod.
#   kubectl exec vllm-0 -- nanprobe status
#   kubectl cp vllm-0:/var/lib/nanprobe incidents/vllm-0
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm
spec:
  serviceName: vllm-pods
  replicas: 1
  selector:
    matchLabels: { app: vllm }
  template:
    metadata:
      labels: { app: vllm }
    spec:
      terminationGracePeriodSeconds: 30  # a pending incident is written before the engine stops
      containers:
        - name: vllm
          image: YOUR_IMAGE  # vLLM's, with nanprobe installed; compose.yaml shows how
          args: [YOUR_MODEL]
          env:
            - { name: NANPROBE, value: "1" }
            - { name: NANPROBE_DIR, value: /var/lib/nanprobe }
          ports:
            - { name: http, containerPort: 8000 }  # also /metrics
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: incidents, mountPath: /var/lib/nanprobe }
  volumeClaimTemplates:
    - metadata:
        name: incidents
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 5Gi }  # above disk_quota, which is 4GiB by default
