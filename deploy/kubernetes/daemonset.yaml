# Made by deploy/helm/render.sh from the chart in deploy/helm/gpufl.
---
# Source: gpufl/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: gpufl
  labels:
    pod-security.kubernetes.io/enforce: privileged

---
# Source: gpufl/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpufl
  namespace: gpufl
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpufl
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpufl
      annotations:
        gpufl/trace: "false"
    spec:
      hostPID: true
      # This gives it the node's name, which every row is labelled with.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      # NVIDIA's runtime lends it NVML without taking a GPU from the node.
      runtimeClassName: "nvidia"
      nodeSelector:
        kubernetes.io/arch: amd64
        nvidia.com/gpu.present: "true"
      # The agent holds the driver open, so it leaves a node while the GPU Operator upgrades that or
      # changes MIG. Operators before 26.7 lack the first label. A node with neither runs the agent.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: nvidia.com/gpu.deploy.client
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change, "false"]
                  - key: nvidia.com/gpu.deploy.device-plugin
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: gpufl
          image: "gpufl:0.1.0"
          args:
            - agent
            - --store=/var/lib/gpufl
            - --listen=9464
            - --nri-socket=/run/nri/nri.sock
            - --opt-out-namespace=kube-system
            - --opt-out-namespace=gpu-operator
          securityContext:
            readOnlyRootFilesystem: true
            appArmorProfile: { type: Unconfined }
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE, SYS_NICE]
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 256Mi
          # Not a liveness probe: it also fails on a full disk, which a restart would not mend.
          readinessProbe:
            httpGet: { host: 127.0.0.1, port: 9464, path: /healthz }
          volumeMounts:
            - { name: store, mountPath: /var/lib/gpufl }
            - { name: shim, mountPath: /var/lib/gpufl-shim }
            - { name: nri, mountPath: /run/nri, readOnly: true }
      volumes:
        - name: store
          hostPath: { path: "/var/lib/gpufl", type: DirectoryOrCreate }
        - name: shim
          hostPath: { path: /var/lib/gpufl-shim, type: DirectoryOrCreate }
        # The socket's folder, since the runtime makes a new socket when it restarts.
        - name: nri
          hostPath: { path: "/var/run/nri", type: DirectoryOrCreate }
