apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ .Release.Name }}
      annotations:
        gpufl/trace: "false"
        {{- with .Values.config }}
        # A change of the settings restarts the agents.
        checksum/config: {{ sha256sum . | quote }}
        {{- end }}
        {{- with .Values.nvidia.cdiDevice }}
        nvidia.cdi.k8s.io/container.gpufl: {{ quote . }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      hostPID: true
      # This gives it the node's name, which every row is labelled with.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      {{- if and .Values.nvidia.runtimeClassName (not .Values.nvidia.cdiDevice) }}
      # NVIDIA's runtime lends it NVML without taking a GPU from the node.
      runtimeClassName: {{ quote .Values.nvidia.runtimeClassName }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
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
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: gpufl
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          args:
            - agent
            - --store=/var/lib/gpufl
            - --listen={{ if .Values.metrics.public }}0.0.0.0:{{ end }}{{ .Values.metrics.port }}
            {{- if .Values.nri.enabled }}
            - --nri-socket=/run/nri/{{ base .Values.nri.socket }}
            {{- range .Values.nri.optOutNamespaces }}
            - --opt-out-namespace={{ . }}
            {{- end }}
            {{- end }}
            {{- if .Values.config }}
            - --config=/etc/gpufl/gpufl.toml
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or .Values.nvidia.monitorMig .Values.extraEnv }}
          env:
            {{- if .Values.nvidia.monitorMig }}
            - { name: NVIDIA_MIG_MONITOR_DEVICES, value: all }
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          {{- if .Values.metrics.public }}
          ports:
            - { name: metrics, containerPort: {{ .Values.metrics.port }} }
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            appArmorProfile: { type: Unconfined }
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE, SYS_NICE]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          # Not a liveness probe: it also fails on a full disk, which a restart would not mend.
          readinessProbe:
            httpGet: { host: 127.0.0.1, port: {{ .Values.metrics.port }}, path: /healthz }
          volumeMounts:
            - { name: store, mountPath: /var/lib/gpufl }
            - { name: shim, mountPath: /var/lib/gpufl-shim }
            {{- if .Values.nri.enabled }}
            - { name: nri, mountPath: /run/nri, readOnly: true }
            {{- end }}
            {{- if .Values.config }}
            - { name: config, mountPath: /etc/gpufl, readOnly: true }
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: store
          hostPath: { path: {{ quote .Values.store }}, type: DirectoryOrCreate }
        - name: shim
          hostPath: { path: /var/lib/gpufl-shim, type: DirectoryOrCreate }
        {{- if .Values.nri.enabled }}
        # The socket's folder, since the runtime makes a new socket when it restarts.
        - name: nri
          hostPath: { path: {{ dir .Values.nri.socket | quote }}, type: DirectoryOrCreate }
        {{- end }}
        {{- if .Values.config }}
        - name: config
          configMap: { name: {{ .Release.Name }} }
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
