# Takes each branch of the chart's templates that its defaults do not.
image: { repository: example.com/gpufl, tag: "1" }
imagePullSecrets: [{ name: registry }]
nri: { enabled: false }
nvidia: { cdiDevice: management.nvidia.com/gpu=all, monitorMig: true }
metrics: { public: true }
config: |
  [label]
  cluster = "east"
extraArgs: [--cpu-frequency, "0"]
extraEnv: [{ name: GPUFL_MAX_OVERHEAD, value: 2% }]
extraVolumes: [{ name: token, secret: { secretName: token } }]
extraVolumeMounts: [{ name: token, mountPath: /token }]
priorityClassName: system-node-critical
podAnnotations: { prometheus.io/scrape: "true" }
