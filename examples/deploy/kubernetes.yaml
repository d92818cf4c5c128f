# One daemon on each node, from daemon.Dockerfile. kubernetes-vllm.yaml has an engine that uses it.
# Create /mnt/nvme/ucm on each node's drive first.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ucm
spec:
  selector:
    matchLabels: {app: ucm}
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # the old daemon holds the socket and the folder until it ends
  template:
    metadata:
      labels: {app: ucm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 180 # to flush the host tier to disk
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # /run is emptied at boot, and the kubelet then makes the socket's folder anew, as root's.
        - name: own-folders
          image: ucm:local
          command: [chown, "2000", /run/ucm, /mnt/nvme/ucm]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
            - {name: disk, mountPath: /mnt/nvme/ucm}
      containers:
        - name: ucm
          image: ucm:local
          command: [ucm, serve]
          env:
            - {name: UCM_LISTEN, value: "unix:///run/ucm/ucm.sock"}
            - {name: UCM_HOST_SIZE, value: 64GiB}
            - {name: UCM_DISK_PATH, value: /mnt/nvme/ucm}
            - {name: UCM_DISK_SIZE, value: 1TiB}
            - {name: UCM_METRICS_LISTEN, value: "0.0.0.0:9464"}
            - {name: UCM_LOG_FORMAT, value: json}
          ports:
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "2", memory: 72Gi}
            limits: {memory: 72Gi} # the host tier, and the index of both tiers
          securityContext:
            runAsUser: 2000
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The port opens once the store has. After a crash, that may take a scan of the drive.
          startupProbe:
            httpGet: {port: metrics, path: /metrics}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {port: metrics, path: /metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
            - {name: disk, mountPath: /mnt/nvme/ucm}
      volumes:
        - {name: socket, hostPath: {path: /run/ucm, type: DirectoryOrCreate}}
        # It must exist, so that a node whose drive is not mounted does not fill its system disk.
        - {name: disk, hostPath: {path: /mnt/nvme/ucm, type: Directory}}
