# An engine, from vllm.Dockerfile, that uses its node's daemon from kubernetes.yaml. Either may start first.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ucm-vllm
spec:
  selector:
    matchLabels: {app: ucm-vllm}
  template:
    metadata:
      labels: {app: ucm-vllm}
    spec:
      automountServiceAccountToken: false
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: ucm-vllm:local
          args:
            - Qwen/Qwen3-8B
            - --kv-transfer-config
            - >-
              {"kv_connector": "UCMConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {"address": "unix:///run/ucm/ucm.sock"}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            runAsUser: 2000 # the daemon's, to share its memory
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {port: http, path: /health}
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
            - {name: disk, mountPath: /mnt/nvme/ucm, readOnly: true} # at the daemon's path, to read its files directly
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: socket, hostPath: {path: /run/ucm, type: DirectoryOrCreate}}
        - {name: disk, hostPath: {path: /mnt/nvme/ucm, type: Directory}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
