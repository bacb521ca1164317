apiVersion: v1
kind: Namespace
metadata:
  name: gpufl
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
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
    spec:
      hostPID: true
      # This gives it the node's name, which every row is labelled with.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      # NVIDIA's runtime lends it NVML without taking a GPU from the node.
      runtimeClassName: nvidia
      nodeSelector:
        kubernetes.io/arch: amd64
        nvidia.com/gpu.present: "true"
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: gpufl
          # Build it from deploy/Dockerfile, and put your registry's name in front.
          image: gpufl:0.1.0
          args: [agent, --store, /var/lib/gpufl, --listen, "9464"]
          securityContext:
            readOnlyRootFilesystem: true
            appArmorProfile: { type: Unconfined }
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE, SYS_NICE]
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          # Not a liveness probe: it also fails on a full disk, which a restart would not mend.
          readinessProbe:
            httpGet: { host: 127.0.0.1, port: 9464, path: /healthz }
          volumeMounts:
            - { name: store, mountPath: /var/lib/gpufl }
            - { name: shim, mountPath: /var/lib/gpufl-shim }
      volumes:
        - name: store
          hostPath: { path: /var/lib/gpufl, type: DirectoryOrCreate }
        - name: shim
          hostPath: { path: /var/lib/gpufl-shim, type: DirectoryOrCreate }
