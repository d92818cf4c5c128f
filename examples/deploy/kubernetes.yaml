# One daemon on each node. An engine's pod mounts the same two host paths at the same places, runs as the same
# user, and calls ucm.connect("unix:///run/ucm/ucm.sock"). Create both folders for that user on the nodes first.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ucm
spec:
  selector:
    matchLabels: {app: ucm}
  template:
    metadata:
      labels: {app: ucm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      terminationGracePeriodSeconds: 180
      securityContext: {runAsUser: 1000, runAsNonRoot: true}
      containers:
        - name: ucm
          image: ucm:local # your own image, with `pip install .` run in it
          command: [ucm, serve]
          env:
            - {name: UCM_LISTEN, value: "unix:///run/ucm/ucm.sock"}
            - {name: UCM_HOST_SIZE, value: 64GiB}
            - {name: UCM_DISK_PATH, value: /mnt/nvme/ucm}
            - {name: UCM_DISK_SIZE, value: 1TiB}
            - {name: UCM_METRICS_LISTEN, value: "0.0.0.0:9464"}
            - {name: UCM_LOG_FORMAT, value: json}
          resources:
            requests: {memory: 68Gi}
            limits: {memory: 68Gi}
          readinessProbe:
            tcpSocket: {port: 9464}
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
            - {name: disk, mountPath: /mnt/nvme/ucm}
      volumes:
        - {name: socket, hostPath: {path: /run/ucm, type: Directory}}
        - {name: disk, hostPath: {path: /mnt/nvme/ucm, type: Directory}}
